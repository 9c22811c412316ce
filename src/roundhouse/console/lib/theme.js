// Light or dark: the system's choice, unless the other one was picked here.

import { iconButton } from "./widgets.js";

const KEY = "roundhouse-theme";
const root = document.documentElement;
root.dataset.theme = localStorage.getItem(KEY) ?? "";

function flip() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem(KEY, (root.dataset.theme = next === system ? "" : next));
}

export const themeButton = () => iconButton("theme", "Switch between light and dark", flip);
