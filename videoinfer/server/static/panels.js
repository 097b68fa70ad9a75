// What stands around the wall: totals, notices, the graph, models, publishers, and a camera's facts.

import { byId, counted, element, number, setItems, setText } from "./dom.js";
import { milliseconds, perSecond } from "./tiles.js";
import { causeOf } from "./words.js";

export function showTotals(sources) {
  const down = sources.filter((source) => source.state !== "running").length;
  const rate = sources.reduce((sum, source) => sum + source.processed_per_second, 0);
  const parts = [
    counted(sources.length, "camera"),
    down && `${down} not running`,
    `${number(Math.round(rate))} frames/s`,
  ];
  setText(byId("totals"), parts.filter(Boolean).join(" · "));
}

export function showSteps(list, steps) {
  setItems(list, steps, (step) => {
    // The picture shows where a line or zone lies.
    const text = ["line", "zone"].includes(step.verb) ? step.text.replace(/ points=\[\[\S+/, "") : step.text;
    const item = element("li", "", element("b", "", step.verb), ` ${text}`);
    item.style.setProperty("--depth", Math.min(step.depth, 8));
    return item;
  });
}

const pair = ([name, value]) =>
  element("li", "", element("span", "", name), element("span", "quiet", value));

const publisher = ([name, figures, error]) =>
  element("li", "", element("p", "", name), element("p", "quiet", figures), element("p", "error", error));

export function showGraph({ graph, device, publishers }) {
  setText(byId("graph-name"), `${graph.script ?? "One model"} · revision ${graph.revision}`);
  showSteps(byId("steps"), graph.steps);
  const example = graph.script && graph.source ? `As built for ${graph.source}` : "";
  setText(byId("graph-note"), graph.unchecked ? `Needs a source: ${graph.unchecked}` : example);
  const models = graph.models.map((model) => [model.name, `${model.task} · ${model.engine}`]);
  setItems(byId("models"), models, pair);
  setText(byId("device"), `On ${device}`);
  const brokers = Object.entries(publishers).map(([name, report]) => {
    const figures = [
      report.connected ? `${number(report.delivered)} delivered` : "not connected",
      report.stored && `${counted(report.stored, "event")} waiting`,
      report.dropped + report.errors && `${number(report.dropped + report.errors)} lost`,
    ];
    return [name, figures.filter(Boolean).join(" · "), (!report.connected && report.last_error) || ""];
  });
  byId("publishing").hidden = !brokers.length;
  setItems(byId("publishers"), brokers, publisher);
}

// `failing` has the sources whose frames fail, as they do on a mistake in a rule.
export function noticesOf({ graph, list_error: listError, disk_warning: diskWarning }, failing) {
  const others = failing.length > 1 ? ` and ${counted(failing.length - 1, "other camera")}` : "";
  const [first] = failing;
  return {
    "graph-error": graph.error && `The graph was not reloaded: ${graph.error}`,
    "frame-error": first && `Frames fail on ${first.name}${others}: ${causeOf(first)}`,
    "list-error": listError && `The list of sources was not applied: ${listError}`,
    "disk-warning": diskWarning,
  };
}

export function showFacts({ source, delay }, record) {
  const facts = [
    ["Frames/s", perSecond(source.processed_per_second)],
    ["Delay", milliseconds(delay)],
    ["Delay, p99", milliseconds(source.latency_seconds?.p99)],
    ["Processed", number(source.processed)],
    ["Skipped", number(source.skipped)],
    ["Dropped", number(source.dropped)],
    ["Failed", number(source.failed)],
    ["Reconnects", number(source.reconnects)],
    ["Decoder", source.decoder ?? "–"],
    ["Size", record ? `${record.width}×${record.height}` : "–"],
    ["URL", source.url],
  ];
  const list = byId("facts");
  const row = (name) => element("div", "", element("dt", "", name), element("dd"));
  setItems(list, facts.map(([name]) => name), row);
  facts.forEach(([, value], index) => setText(list.children[index].lastChild, value));
  // Otherwise it stands on the picture.
  setText(byId("detail-error"), source.state === "running" ? causeOf(source) : "");
}
