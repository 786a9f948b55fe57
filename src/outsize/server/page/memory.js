// Where each model's bytes lie, and what now limits its speed.

import { byId, element } from "./dom.js";

const TIERS = { gpu: "GPU", ram: "RAM", drive: "Drive" };
const CONTENTS = { weights: "weights", kv: "KV cache", other: "activations and adapters" };
const LIMITS = {
  drive: "the drive",
  bus: "the bus to the GPU",
  memory: "memory bandwidth",
  compute: "arithmetic",
};

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const held = (model, tier) => sum(Object.values(model[tier]));

function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  return bytes ? `${Math.ceil(bytes / 2 ** 20)} MiB` : "0";
}

export function show({ ram, models }) {
  byId("budget").textContent = `The server holds ${size(ram.used)} of its ${size(ram.budget)} of RAM.`;
  const tiers = Object.keys(TIERS).filter((x) => x !== "gpu" || models.some((m) => held(m, x)));
  byId("models").replaceChildren(...models.map((model) => card(model, tiers)));
}

function card(model, tiers) {
  const whole = sum(tiers.map((tier) => held(model, tier)));
  const className = model.running + model.waiting ? "model busy" : "model";
  const head = [element("h3", {}, model.name), element("p", {}, state(model))];
  return element("section", { className }, head, tiers.map((tier) => bar(model, tier, whole)));
}

function state({ running, waiting, limit, tokens_per_second, read_bytes_per_second }) {
  if (!limit) return running + waiting ? "Starting" : "Idle";
  const requests = running + waiting ? `${running} running, ${waiting} waiting. ` : "";
  const reads = read_bytes_per_second ? `, reading ${size(read_bytes_per_second)}/s` : "";
  return `${requests}${tokens_per_second.toFixed(1)} tokens/s${reads}. Limited by ${LIMITS[limit]}.`;
}

function bar(model, tier, whole) {
  const parts = Object.keys(CONTENTS).map((className) => {
    const part = element("span", { className });
    part.style.width = `${(100 * model[tier][className]) / whole}%`;
    return part;
  });
  const title = Object.entries(CONTENTS)
    .map(([key, name]) => `${name} ${size(model[tier][key])}`)
    .join(", ");
  const drawn = element("span", { className: "bar", role: "img", ariaLabel: title, title }, parts);
  const cells = [element("span", {}, TIERS[tier]), drawn, element("span", {}, size(held(model, tier)))];
  return element("div", { className: "tier" }, cells);
}
