// Memory against the budget, and the machines that hold it.

import { h } from "../lib/dom.js";
import { count, number, size, sum } from "../lib/format.js";
import { server } from "../lib/server.js";
import { badge, bar, chip, failure, hue, legend, stat } from "../lib/widgets.js";

const title = (resource) => (resource === "ram" ? "Memory" : `Memory on ${resource}`);

/** Names that share workers share their memory too, and so have one share between them. */
function shares(resource, used) {
  const loaded = server.models.filter((model) => model.memory[resource] && model.state !== "unloaded");
  const workers = ({ name, replicas }) => replicas.map(({ node, pid }) => `${node} ${pid}`).join() || name;
  const groups = [...Map.groupBy(loaded, workers).values()];
  const parts = groups.map((models, index) => ({
    label: models.map((model) => model.name).join(" + "),
    bytes: models[0].memory[resource],
    colour: hue(index),
  }));
  const rest = used - sum(parts.map((part) => part.bytes));
  return rest > 2 ** 20 ? [...parts, { label: "other", bytes: rest, colour: "var(--edge)" }] : parts;
}

function gauge([resource, { used, budget }]) {
  const parts = shares(resource, used);
  const scale = Math.max(budget, sum(parts.map((part) => part.bytes)));
  const slice = ({ label, bytes, colour }) =>
    h("i", { key: label, title: label, style: { width: `${(100 * bytes) / scale}%`, "--hue": colour } });
  const values = { "aria-label": title(resource), "aria-valuenow": used, "aria-valuemax": budget };
  return h(".stack.tight",
    stat(title(resource), size(used), `of ${size(budget)}`),
    h(".bar.thick", { role: "meter", ...values }, parts.map(slice)),
    legend(parts.map(({ label, bytes, colour }) => [`${label} ${size(bytes)}`, colour])));
}

export const memoryCard = () => h(".card.stack.memory", Object.entries(server.memory).map(gauge));

function nodeCard({ name, address, alive, problem, labels, cores, gpus, memory }) {
  const here = server.models.filter((model) => model.replicas.some((replica) => replica.node === name));
  const tags = Object.entries(labels).map((pair) => pair.join("="));
  const cards = gpus && `${number(gpus.used)} of ${count(gpus.total, "GPU")} in use`;
  return h(".card.stack.tight", { key: `${name} ${address} ${alive}` },
    h(".row.apart", h("h3", name), alive ? badge("ready", "alive") : badge("failed", "down")),
    h("small", [address !== name && address, count(cores, "core"), cards, ...tags].filter(Boolean).join(" · ")),
    failure(problem),
    alive && Object.entries(memory).map(([resource, { used, budget }]) => [
      h(".row.apart", h("small", title(resource)), h("small.number", `${size(used)} of ${size(budget)}`)),
      bar(`${title(resource)} of ${name}`, used / budget, "meter"),
    ]),
    alive && h(".row", here.length ? here.map((model) => chip(model.name)) : h("small", "Nothing is loaded here.")));
}

export const nodeCards = () =>
  server.cluster && h("section.nodes", { "aria-label": "Nodes" }, server.nodes.map(nodeCard));
