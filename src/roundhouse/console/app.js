// The frame: which page is shown, and the clock that keeps it current.
//
// A page is `{element, open?(query), load?(), draw()}`. It is made once, so what was typed on it outlasts a visit to
// another. Each turn fetches the models, lets the page `load` what else it needs, and has it `draw`.

import { key } from "./lib/api.js";
import { h, patch } from "./lib/dom.js";
import { link } from "./lib/format.js";
import { refresh, server } from "./lib/server.js";
import { themeButton } from "./lib/theme.js";
import { unlockPage } from "./lib/unlock.js";
import { iconButton } from "./lib/widgets.js";
import { modelsPage } from "./models/page.js";
import { sample } from "./models/traffic.js";
import { pipelinesPage } from "./pipelines/page.js";
import { playgroundPage } from "./playground/page.js";
import { reviewPage } from "./review/page.js";
import { trainingPage } from "./training/page.js";

const TURN_MS = 1000;
// `place` is the part of a page's query that its link leads back to.
const PAGES = new Map([
  ["models", { title: "Models", make: modelsPage }],
  ["playground", { title: "Playground", make: playgroundPage, place: "task", forAnyKey: true }],
  ["review", { title: "Review", make: reviewPage, place: "name" }],
  ["training", { title: "Training", make: trainingPage, place: "job" }],
  ["pipelines", { title: "Pipelines", make: pipelinesPage, place: "name" }],
]);
const [main, banner, nav, tools] = ["main", "banner", "pages", "tools"].map((id) => document.getElementById(id));
let current, timer, working, again, locked;

function route() {
  const [, asked, search] = location.hash.match(/^#\/(\w*)\??(.*)$/) ?? [];
  const query = new URLSearchParams(search);
  const allowed = new Map([...PAGES].filter(([, { forAnyKey }]) => server.admin || forAnyKey));
  const name = allowed.has(asked) ? asked : [...allowed.keys()][0];
  const entry = PAGES.get(name);
  current = entry.page ??= entry.make();
  entry.href = query.has(entry.place) ? link(name, { [entry.place]: query.get(entry.place) }) : undefined;
  document.title = `${entry.title} · Roundhouse`;
  patch(nav, [...allowed].map(([each, { title, href = `#/${each}` }]) =>
    h("a", { href, "aria-current": each === name ? "page" : null }, title)));
  if (main.firstChild !== current.element) {
    main.replaceChildren(current.element);
    if (document.activeElement === document.body) main.focus({ preventScroll: true });
  }
  current.open?.(query);
  current.draw();
}

function drawTools() {
  const reference = h("a.button.quiet", { href: "docs" }, "API");
  patch(tools, reference, themeButton(), key.get() && iconButton("lock", "Forget the key", key.forget));
}

function lock() {
  if (current || key.get()) return key.forget();
  [locked, server.admin] = [true, true];
  patch(nav);
  main.replaceChildren(unlockPage(() => {
    locked = false;
    turn();
  }));
  main.querySelector("input").focus();
}

async function turn() {
  if ((again = working) || locked) return;
  clearTimeout(timer);
  working = true;
  let trouble;
  try {
    await refresh();
    if (!current) route();
    // Traffic is followed on every page, so that the last minute is there on coming back to the models.
    await Promise.all([current.load?.(), server.admin && sample()]).finally(() => current.draw());
  } catch (error) {
    if (error.status === 401) lock();
    else trouble = `${error.message} Trying again…`;
    if (error.status === undefined) reportError(error);
  }
  patch(banner, trouble);
  drawTools();
  working = false;
  if (again) turn();
  else if (!document.hidden && (server.admin || trouble)) timer = setTimeout(turn, TURN_MS);
}

addEventListener("changed", turn);
addEventListener("unauthorized", () => current && key.get() && key.forget());
addEventListener("visibilitychange", turn);
addEventListener("resize", () => current?.draw());
addEventListener("hashchange", () => {
  if (current) route();
  turn();
});
// A file that misses its drop zone would otherwise replace the page.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
}
turn();
