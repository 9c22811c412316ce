// Numbers and times as people read them.

export const NONE = "–";
const known = (show) => (value) => (Number.isFinite(value) ? show(value) : NONE);

export const number = known((value) =>
  value.toLocaleString("en", Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 }),
);
export const percent = known((share) => `${Number((100 * share).toFixed(1))}%`);
export const count = (many, noun) => `${number(many)} ${noun}${many === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const size = known((bytes) => {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((seconds) => {
  if (seconds < 0.01) return `${Number((1000 * seconds).toFixed(seconds < 0.001 ? 2 : 1))} ms`;
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 59.5) return `${Number(seconds.toFixed(seconds < 10 ? 2 : 0))} s`;
  const [whole, minutes] = [Math.round(seconds), Math.floor(Math.round(seconds) / 60)];
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
});

export const clock = (epochSeconds) =>
  new Date(1000 * epochSeconds).toLocaleTimeString(undefined, { timeStyle: "medium" });

export function ago(epochSeconds) {
  const minutes = Math.floor((Date.now() / 1000 - epochSeconds) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 24 * 60) return minutes < 60 ? `${minutes} min ago` : `${Math.floor(minutes / 60)} h ago`;
  return new Date(1000 * epochSeconds).toLocaleDateString(undefined, { dateStyle: "medium" });
}

export const sum = (values) => values.reduce((total, each) => total + each, 0);
export const link = (page, query) => `#/${page}?${new URLSearchParams(query)}`;
