// Two loops, one for the state and one for pictures, and the dialogs.

import { Refused, explain, hasToken, repeat, request, setToken } from "./client.js";
import { byId, setText } from "./dom.js";
import { addEvents, showFacts, showGraph, showSteps, showTotals } from "./panels.js";
import { Screen, refresh } from "./screen.js";
import { Tiles, stateOf } from "./tiles.js";

const detail = byId("detail");
const large = new Screen(detail.querySelector(".picture"));
const tiles = new Tiles(openDetail);
let instance = null;
let lastEvent = 0;
let online = false;

function setOnline(isOnline, notice = "") {
  online = isOnline;
  document.body.classList.toggle("offline", !online);
  setText(byId("notice"), notice);
}

async function loadState() {
  const query = new URLSearchParams({ after: lastEvent, source: large.name ?? "" });
  const state = await (await request(`wall/state?${query}`)).json();
  if (state.instance !== instance) {
    instance = state.instance;
    lastEvent = large.number = 0;
    tiles.forgetNumbers();
  }
  const events = state.events.filter((event) => event.number > lastEvent);
  // After a restart, the next answer brings those that this one left out.
  if (events.length && Number(query.get("after")) <= lastEvent) {
    addEvents(events);
    lastEvent = events.at(-1).number;
  }
  tiles.update(state.sources);
  showTotals(state.sources);
  showGraph(state);
  showSteps(byId("detail-steps"), state.graph.source === large.name ? state.graph.steps : []);
  if (detail.open) updateDetail();
  setOnline(true);
}

repeat(async () => {
  if (byId("signing-in").open) return 250;
  try {
    await loadState();
  } catch (error) {
    const needsToken = error.status === 401;
    const notice = error instanceof Refused ? error.message : "No connection. Trying again.";
    setOnline(false, needsToken ? "" : notice);
    if (needsToken) ask("signing-in", hasToken() ? "That is not the server's token." : "");
  }
  return 1000;
});

repeat(async () => {
  const screens = large.name === null ? tiles.visibleScreens() : [large];
  // The other loop reports a lost connection.
  if (online && screens.length) await refresh(screens).catch(() => {});
  return screens.length > 6 ? 250 : 90;
});

function openDetail(name) {
  setText(byId("detail-name"), name);
  showSteps(byId("detail-steps"), []);
  large.show(name);
  detail.showModal();
  updateDetail();
}

function updateDetail() {
  const tile = tiles.byName.get(large.name);
  if (!tile) return detail.close();
  large.setState(stateOf(tile.source));
  showFacts(tile, large.record ?? tile.screen.record);
}

detail.addEventListener("close", () => detail.open || large.show(null));

function ask(id, complaint = "") {
  setText(byId(id).querySelector(".error"), complaint);
  byId(id).showModal();
}

// The dialog stays open, with what was typed, until `act` succeeds.
function onSubmit(id, act) {
  const form = byId(id).querySelector("form");
  const submit = form.querySelector(".buttons :last-child");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    submit.disabled = true;
    try {
      await act(new FormData(form));
      form.reset();
      byId(id).close();
      loadState().catch(() => {});
    } catch (error) {
      setText(form.querySelector(".error"), explain(error));
    }
    submit.disabled = false;
  });
}

function parseParams(text) {
  const params = new Map();
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const [, key, value] = line.match(/^\s*([^=]*[^=\s])\s*=(.*)$/s) ?? [];
    if (!key) throw new Error("Write each param as key=value, on a line of its own.");
    if (params.has(key)) throw new Error(`The param ${key} is given twice.`);
    params.set(key, value.trim());
  }
  return Object.fromEntries(params);
}

onSubmit("signing-in", async (fields) => {
  setToken(fields.get("token").trim());
  await loadState().catch((error) => {
    throw error.status === 401 ? new Error("That is not the server's token.") : error;
  });
});

onSubmit("adding", async (fields) => {
  const body = {
    url: fields.get("url").trim(),
    name: fields.get("name").trim() || null,
    params: parseParams(fields.get("params")),
  };
  await request("sources", { method: "POST", body, patient: true });
});

onSubmit("removing", async () => {
  const name = byId("removing-name").textContent;
  await request(`sources/${encodeURIComponent(name)}`, { method: "DELETE" });
  detail.close();
});

byId("add").addEventListener("click", () => ask("adding"));

byId("remove").addEventListener("click", () => {
  setText(byId("removing-name"), large.name);
  ask("removing");
});

byId("reload").addEventListener("click", async ({ target }) => {
  target.disabled = true;
  // The state says how it went.
  await request("graph/reload", { method: "POST", patient: true }).catch(() => {});
  await loadState().catch(() => {});
  target.disabled = false;
  target.focus();
});

for (const button of document.querySelectorAll("[data-close]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
