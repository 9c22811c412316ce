// Calls the server's routes, with the key if there is one.

const KEY = "roundhouse-key";

/** Kept for this tab only, and only as long as its key. */
export const session = {
  hasEnded: false,
  get: (name) => sessionStorage.getItem(name),
  set: (name, value) => session.hasEnded || sessionStorage.setItem(name, value),
  remove: (name) => sessionStorage.removeItem(name),
};

export const key = {
  arriving: null, // settles once the server's first key, which closes it, has been made and set
  get: () => session.get(KEY),
  set: (value) => (value ? session.set(KEY, value) : session.remove(KEY)),
  /** Loading the page again leaves nothing of what was done with it. */
  forget() {
    session.hasEnded = true;
    sessionStorage.clear();
    location.reload();
  },
};

/** A `status` of 0 means that the server did not answer. */
export class Refusal extends Error {
  constructor(status, { message, param, op, code }) {
    super(message);
    Object.assign(this, { status, param, op, code });
  }
}

/** An integer too long for JavaScript's numbers keeps its digits, for `JSON.stringify`. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    (Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value));
export const pretty = (text) => JSON.stringify(parse(text), null, 2);

/** Relative to the page, so that the console also works under a proxy's prefix. */
export const address = (path) => new URL(`.${path}`, document.baseURI).href;
export const wasStopped = (error) => error.name === "AbortError";
const authorization = () => (key.get() ? { Authorization: `Bearer ${key.get()}` } : {});
const unreachable = (message = "The server does not answer.") => new Refusal(0, { message });

function refusal(status, text) {
  try {
    return new Refusal(status, JSON.parse(text).error);
  } catch {
    return new Refusal(status, { message: `The server answered with status ${status}.` });
  }
}

/** `body` is a form, a file or JSON data. Gives the response, whatever its status. */
export function request(method, path, body, { headers, ...options } = {}) {
  const isJson = body !== undefined && !(body instanceof FormData || body instanceof Blob);
  return fetch(address(path), {
    method,
    ...options,
    headers: { ...authorization(), ...(isJson && { "Content-Type": "application/json" }), ...headers },
    body: isJson ? JSON.stringify(body) : body,
  }).catch((error) => Promise.reject(wasStopped(error) ? error : unreachable()));
}

/** Gives the response, or throws a `Refusal`. */
export async function send(...asked) {
  const [used, response] = [key.get(), await request(...asked)];
  if (response.status === 401) {
    if (asked[0] === "GET") await key.arriving;
    if (key.get() !== used) return send(...asked);
    dispatchEvent(new Event("unauthorized"));
  }
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

export const call = async (...asked) => (await send(...asked)).json();
export const get = (path) => call("GET", path);

/** The values of a streamed answer, in JSON lines or server-sent events. An error among them is thrown. */
export async function* values(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = (error) => Promise.reject(wasStopped(error) ? error : unreachable("The connection was lost."));
  for (let rest = "", piece; !(piece = await reader.read().catch(broken)).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.map((each) => each.replace(/^data: /, "")).filter((each) => each.startsWith("{"))) {
      const value = parse(line);
      if (value.error?.message) throw new Refusal(500, value.error);
      yield value;
    }
  }
}

/** A slow call, whose `onProgress` is told how far it is. */
export async function follow(method, path, body, onProgress, signal) {
  const response = await send(method, path, body, { headers: { Accept: "application/x-ndjson" }, signal });
  for await (const value of values(response)) {
    if (Object.keys(value).join() !== "progress") return value;
    onProgress(value.progress);
  }
  throw unreachable("The connection was lost.");
}

export function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value !== undefined) form.append(name, value);
  return form;
}

/** Posts a form. Unlike `fetch`, this can tell how much has been sent. */
export function upload(path, fields, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", address(path));
    for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    request.onerror = () => reject(unreachable("The upload was cut off."));
    request.onabort = () => reject(signal.reason);
    request.onload = () => {
      if (request.status === 200) resolve(JSON.parse(request.responseText));
      else reject(refusal(request.status, request.responseText));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(formOf(fields));
  });
}
