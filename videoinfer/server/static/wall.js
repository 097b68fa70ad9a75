// Two loops, one for the state and one for pictures, and the buttons that lead from view to view.

import { HttpError, hasToken, repeat, request, setToken } from "./client.js";
import { Detail } from "./detail.js";
import { onSubmit, openForm, showNotices } from "./dialogs.js";
import { byId } from "./dom.js";
import { Events } from "./events.js";
import { CameraForms } from "./forms.js";
import { noticesOf, showGraph, showTotals } from "./panels.js";
import { refresh } from "./screen.js";
import { Search } from "./search.js";
import { Tiles } from "./tiles.js";

// The state's loop reports a lost connection.
const catchUp = () => loadState().catch(() => {});
const tiles = new Tiles((name) => {
  detail.open(name);
  catchUp();
});
const detail = new Detail(tiles, catchUp);
const forms = new CameraForms(catchUp);
const events = new Events();
const search = new Search();
let instance = null;
let lastEvent = 0;
let online = false;
let [asked, answered] = [0, 0];

function setOnline(isOnline, notice = "") {
  online = isOnline;
  document.body.classList.toggle("offline", !online);
  showNotices({ notice });
}

async function loadState() {
  const query = new URLSearchParams({ after: lastEvent, source: detail.name ?? "" });
  const number = ++asked;
  const state = await (await request(`wall/state?${query}`)).json();
  // An answer that was overtaken would undo a change on the screen.
  if (number < answered) return;
  answered = number;
  if (state.instance !== instance) {
    instance = state.instance;
    lastEvent = detail.screen.number = 0;
    tiles.forgetNumbers();
  }
  // After a restart, the next answer brings those that this one left out.
  const isWhole = Number(query.get("after")) <= lastEvent;
  const fresh = state.events.filter((event) => isWhole && event.number > lastEvent);
  lastEvent = fresh.at(-1)?.number ?? lastEvent;
  events.update(state, fresh);
  search.update(state);
  tiles.update(state.sources);
  detail.update(state);
  showTotals(state.sources);
  showGraph(state);
  showNotices(noticesOf(state, tiles.failing()));
  setOnline(true);
}

repeat(async () => {
  if (byId("signing-in").open) return 250;
  try {
    await loadState();
  } catch (error) {
    const needsToken = error.status === 401;
    const notice = error instanceof HttpError ? error.message : "No connection to the server. Trying again.";
    setOnline(false, needsToken ? "" : notice);
    if (needsToken) openForm("signing-in", hasToken() ? "That is not the server's token." : "");
  }
  return 1000;
});

repeat(async () => {
  const screens = detail.name === null ? tiles.visibleScreens() : [detail.screen];
  const isCovered = ["history", "finder", "evidence"].some((id) => byId(id).open);
  if (online && screens.length && !isCovered) await refresh(screens).catch(() => {});
  return screens.length > 6 ? 250 : 90;
});

onSubmit("signing-in", async (fields) => {
  setToken(fields.get("token").trim());
  await loadState().catch((error) => {
    throw error.status === 401 ? new Error("That is not the server's token.") : error;
  });
});

const onClick = (id, act) => byId(id).addEventListener("click", act);

onClick("add", () => forms.edit());
onClick("edit", () => forms.edit(detail.source));
onClick("remove", () => forms.remove(detail.name));
onClick("search", () => events.open());
onClick("own-events", () => events.open(detail.name));

onClick("reload", async ({ target }) => {
  target.disabled = true;
  // The state says how it went.
  await request("graph/reload", { method: "POST", timeout: false }).catch(() => {});
  await catchUp();
  target.disabled = false;
  target.focus();
});
