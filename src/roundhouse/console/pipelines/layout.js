// Places a graph in columns, from left to right. An edge that passes over a column gets a lane of its own there, so
// that it never runs behind an op.

import { sum } from "../lib/format.js";

export const [WIDTH, HEIGHT] = [164, 86];
const [ACROSS, DOWN, LANE] = [40, 14, 4];

/** `ops` come after their inputs. Gives each one's top left corner by name, the edges as paths, and the whole size. */
export function layOut(ops) {
  const [columns, places, routes] = [[], new Map(), []];
  const add = (column, height, before) => {
    const place = { column, height, before, x: column * (WIDTH + ACROSS) };
    (columns[column] ??= []).push(place);
    return place;
  };
  for (const { name, inputs } of ops) {
    const sources = [...new Set(inputs)].map((input) => places.get(input));
    const column = Math.max(-1, ...sources.map((source) => source.column)) + 1;
    const ways = sources.map((source) => {
      const way = [source];
      for (let at = source.column + 1; at < column; at++) way.push((way.at(-1).lane ??= add(at, LANE, [way.at(-1)])));
      return way;
    });
    places.set(name, add(column, HEIGHT, ways.map((way) => way.at(-1))));
    routes.push(...ways.map((way) => [...way, places.get(name)]));
  }

  const middle = (place) => place.y + place.height / 2;
  const pull = ({ before }) => sum(before.map(middle)) / (before.length || 1);
  const extent = (column) => sum(column.map((place) => place.height + DOWN)) - DOWN;
  const height = Math.max(...columns.map(extent));
  for (const column of columns) {
    let y = (height - extent(column)) / 2;
    for (const place of column.sort((a, b) => pull(a) - pull(b))) [place.y, y] = [y, y + place.height + DOWN];
  }

  const reach = (place, index, route) => {
    const [x, y, bend] = [place.x, middle(place), place.x - ACROSS / 2];
    if (!index) return `M${x + WIDTH} ${y}`;
    return `C${bend} ${middle(route[index - 1])} ${bend} ${y} ${x} ${y}${index < route.length - 1 ? `h${WIDTH}` : ""}`;
  };
  const edges = routes.map((route) => `${route.map(reach).join("")}m-5 -4l5 4l-5 4`);
  return { places, edges, width: columns.length * (WIDTH + ACROSS) - ACROSS, height };
}
