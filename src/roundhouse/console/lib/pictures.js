// A picture that is to be sent, as a data URI.

import { size } from "./format.js";

const BYTES = 64 * 2 ** 20;
const KEPT_BYTES = 2 ** 19; // up to which a file in a usual format is sent as it is
const SIDE = 2048; // pixels, beyond which no model looks closer

function dataUri(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** A photo is scaled down, so that a chat with several still fits the tab's storage and a request's limit. */
export async function readPicture(file) {
  if (file.size > BYTES) throw new Error(`${file.name} is over the limit of ${size(BYTES)}.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that can be read. Use PNG, JPEG, WebP or GIF.`);
  });
  if (file.size <= KEPT_BYTES && /^image\/(png|jpeg|webp|gif)$/.test(file.type)) return dataUri(file);
  const scale = Math.min(1, SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(scale * side)));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return dataUri(await context.canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
}
