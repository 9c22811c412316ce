// Places a graph's ops so that all of it is in sight: from left to right, or else from the top down.

import dagre from "../vendor/dagre.js";

const HEIGHT = 86;
const GAPS = { nodesep: 14, edgesep: 8, ranksep: 36, marginx: 3, marginy: 3 };
const MOST = 100; // ops, beyond which a drawing helps nobody

const widthOf = (name) => Math.max(164, 90 + 8.5 * name.length);

function draw(ops, rankdir) {
  const graph = new dagre.graphlib.Graph().setGraph({ rankdir, ...GAPS });
  for (const { name } of ops) graph.setNode(`op ${name}`, { width: widthOf(name), height: HEIGHT });
  for (const { name, inputs } of ops) for (const input of inputs) graph.setEdge(`op ${input}`, `op ${name}`, {});
  dagre.layout(graph);
  const corner = ({ x, y, width, height }) => ({ x: x - width / 2, y: y - height / 2, width, height });
  const places = new Map(ops.map(({ name }) => [name, corner(graph.node(`op ${name}`))]));
  return { ...graph.graph(), places, edges: graph.edges().map((edge) => arrow(graph.edge(edge).points)) };
}

/** A curve that bends at each point but the ends. */
function arrow(points) {
  const at = ({ x, y }) => `${x} ${y}`;
  const between = (a, b) => ({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
  const bends = points.slice(1, -1).map((point, index) => `Q${at(point)} ${at(between(point, points[index + 2]))}`);
  const [before, end] = points.slice(-2);
  const angle = Math.atan2(end.y - before.y, end.x - before.x);
  const barb = (turn) => at({ x: end.x - 6 * Math.cos(angle + turn), y: end.y - 6 * Math.sin(angle + turn) });
  return `M${at(points[0])}${bends.join("")}L${at(end)}M${barb(0.6)}L${at(end)}L${barb(-0.6)}`;
}

let last = {};

/** Each op's box by name, the edges as paths, and the whole size; or nothing if no drawing fits that `room`. */
export function layOut(ops, room) {
  const shape = JSON.stringify(ops.map(({ name, inputs }) => [name, inputs]));
  if (shape !== last.shape) last = { shape, ways: ops.length > MOST ? [] : ["LR", "TB"].map((way) => draw(ops, way)) };
  return last.ways.find(({ width }) => width <= room);
}
