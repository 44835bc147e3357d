// A stream's stages from first to last, each with its rate, its drops, and the rate's recent course.

import { h } from "../dom.js";
import { brief, bytes, count, rate } from "../format.js";
import { icon } from "./icons.js";
import { badge, dash, empty, facts } from "./widgets.js";

const MAX_READINGS = 60;
const LOSSES = ["dropped", "unsent", "malformed", "late", "errors"];

/** Each stage's rates at the latest loads. */
export class Rates {
  #byStage = new Map();

  /** Those of streams that are not among these are forgotten. */
  note(streams) {
    const entries = streams.flatMap(({ metadata, status }) =>
      status.stages.map((stage) => [
        `${metadata.uid}/${stage.name}`,
        [...this.of(metadata, stage), stage.rate].slice(-MAX_READINGS),
      ]),
    );
    this.#byStage = new Map(entries);
  }

  of(metadata, stage) {
    return this.#byStage.get(`${metadata.uid}/${stage.name}`) ?? [];
  }
}

export function pipeline({ metadata, status }, rates) {
  if (!status.stages.length) return empty("No stage has started");
  const step = (stage, index) =>
    h("li", { key: stage.name }, index > 0 && icon("arrow"), stageBox(stage, rates.of(metadata, stage)));
  return h("ol.pipeline", status.stages.map(step));
}

function stageBox(stage, readings) {
  const { counters } = stage;
  const tone = stage.running === stage.workers ? "good" : "waiting";
  const metrics = Object.entries(stage.metrics).map(([name, value]) => [name, brief(value)]);
  return h(
    "div.stage",
    h("header", h("h3", stage.name), badge(`${stage.running}/${stage.workers} workers`, tone)),
    h("div.rate", h("strong", rate(stage.rate) ?? dash()), sparkline(readings)),
    drops(stage),
    facts([
      ["Received", counters.received !== undefined && count(counters.received)],
      ["Emitted", counters.emitted !== undefined && count(counters.emitted)],
      ...LOSSES.map((name) => [name[0].toUpperCase() + name.slice(1), counters[name] > 0 && count(counters[name])]),
      ["CPU", stage.cpu !== null && brief(stage.cpu)],
      ["Memory", stage.memoryBytes !== null && bytes(stage.memoryBytes)],
    ]),
    metrics.length > 0 && facts(metrics),
    stage.lastError && h("p.message.error", stage.lastError),
  );
}

function drops({ dropRate }) {
  if (dropRate) return badge(`Dropping ${rate(dropRate)}`, "bad");
  return h("span.muted", dropRate === null ? "No recent figures" : "No drops");
}

function sparkline(readings) {
  const top = Math.max(...readings, 1e-9) * 1.15;
  const x = (index) => (100 * index) / Math.max(readings.length - 1, 1);
  const y = (value) => 23 - (22 * value) / top;
  const pen = (index) => ((readings[index - 1] ?? null) === null ? "M" : "L"); // It lifts where a reading is missing.
  const point = (value, index) => (value === null ? "" : `${pen(index)}${x(index).toFixed(1)} ${y(value).toFixed(1)}`);
  const props = { viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": "true" };
  return h("svg.sparkline", props, h("path", { d: readings.map(point).join("") }));
}
