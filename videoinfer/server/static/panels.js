// What stands around the wall: totals, the graph, models, publishers, events, and a camera's facts.

import { byId, counted, element, setItems, setText } from "./dom.js";
import { milliseconds, perSecond, stateOf } from "./tiles.js";

const MAX_EVENTS = 100;

export function showTotals(sources) {
  const down = sources.filter((source) => source.state !== "running").length;
  const rate = sources.reduce((sum, source) => sum + source.processed_per_second, 0);
  const parts = [
    counted(sources.length, "camera"),
    down && `${down} not running`,
    `${Math.round(rate).toLocaleString("en")} frames/s`,
  ];
  setText(byId("totals"), parts.filter(Boolean).join(" · "));
}

export function showSteps(list, steps) {
  setItems(list, steps, (step) => {
    const item = element("li", "", element("b", "", step.verb), ` ${step.text}`);
    item.style.setProperty("--depth", Math.min(step.depth, 8));
    return item;
  });
}

const pair = ([name, value]) =>
  element("li", "", element("span", "", name), element("span", "quiet", value));

export function showGraph({ graph, device, publishers }) {
  setText(byId("graph-name"), `${graph.script ?? "One model"} · revision ${graph.revision}`);
  setText(byId("graph-error"), graph.error ? `Not reloaded: ${graph.error}` : "");
  showSteps(byId("steps"), graph.steps);
  const example = graph.script && graph.source ? `As built for ${graph.source}` : "";
  setText(byId("graph-note"), graph.unchecked ? `Needs a source: ${graph.unchecked}` : example);
  const models = graph.models.map((model) => [model.name, `${model.task} · ${model.engine}`]);
  setItems(byId("models"), models, pair);
  setText(byId("device"), `On ${device}`);
  const brokers = Object.entries(publishers).map(([name, report]) => [
    name,
    report.connected ? `${report.delivered.toLocaleString("en")} delivered` : "not connected",
  ]);
  byId("publishing").hidden = !brokers.length;
  setItems(byId("publishers"), brokers, pair);
}

export function addEvents(events) {
  const list = byId("events");
  for (const { source, wall_time: wallTime, event } of events) {
    const { type, ...fields } = event;
    const time = new Date(wallTime * 1000).toLocaleTimeString(undefined, { hourCycle: "h23" });
    const words = Object.entries(fields).map(
      ([key, value]) => `${key}=${typeof value === "string" ? value : JSON.stringify(value)}`,
    );
    const what = element("p", "", element("b", "", type), ` ${words.join(" ").slice(0, 300)}`);
    what.title = what.textContent;
    const where = element("div", "quiet", element("p", "", source), element("time", "", time));
    list.prepend(element("li", "", what, where));
  }
  while (list.children.length > MAX_EVENTS) list.lastChild.remove();
  byId("no-events").hidden = list.children.length > 0;
}

export function showFacts({ source, delay }, record) {
  const number = (value) => value.toLocaleString("en");
  const facts = [
    ["State", stateOf(source)],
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
  setText(byId("detail-error"), source.message ?? "");
}
