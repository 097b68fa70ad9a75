// The hits of a search, as a grid or in order of time, and one hit's large view.

import { request } from "./client.js";
import { button, byId, element } from "./dom.js";
import { fetchFile, openEvidence, paint, pathOf } from "./evidence.js";
import { duration, moment, position } from "./words.js";

// The browser has six connections, and the rest of the page needs some.
const THUMBNAIL_REQUESTS = 3;
// The stored end of a track that is still in view lags behind, and its `leave` comes later still.
const EVENT_MARGIN_SECONDS = 60;
const MAX_EVENT_PAGES = 5;

export const nameOf = ({ label, track_id: track }) => (track == null ? label : `${label} #${track}`);
const startOf = (hit, withDay) => (hit.wall_start == null ? position(hit.start) : moment(hit.wall_start, withDay));
const stayOf = ({ start, end }) => (end - start >= 0.05 ? `for ${duration(end - start)}` : "");
export const placeOf = (hit, withDay) => `${hit.source} · ${startOf(hit, withDay)}`;

// Of its track's events that have a clip, the nearest to its best view.
async function eventOf(hit, signal) {
  if (hit.track_id == null || !hit.is_live) return null;
  const query = { source: hit.source, start: hit.wall_start - 1, end: hit.wall_end + EVENT_MARGIN_SECONDS, limit: 1000 };
  const own = [];
  for (let [page, cursor] = [0, ""]; cursor !== null && page < MAX_EVENT_PAGES; page++) {
    const answer = await (await request(`events?${new URLSearchParams({ ...query, cursor })}`, { signal })).json();
    own.push(...answer.events.filter((event) => event.track_id === hit.track_id && pathOf(event, "clip")));
    cursor = answer.next;
  }
  const distance = (event) => Math.abs(event.wall_time - (hit.wall_start + hit.time - hit.start));
  return own.sort((one, other) => distance(one) - distance(other))[0] ?? null;
}

export class HitList {
  // `follow` is given the query that a button asks for.
  constructor(follow) {
    Object.assign(this, { follow, time: 0, painting: new AbortController() });
  }

  // `subject` is the hit that they were found for.
  show(hits, { hit: subject, isTimeline = false } = {}) {
    this.painting.abort();
    const { signal } = (this.painting = new AbortController());
    const items = hits.map((hit) => this.item(hit, hits, isTimeline && hit.id === subject.id));
    byId("hits").className = isTimeline ? "timeline" : "grid";
    byId("hits").replaceChildren(...items);
    const waiting = hits.map((hit, at) => [hit, items[at].querySelector("canvas")]);
    const work = async () => {
      while (waiting.length && !signal.aborted) {
        const [hit, canvas] = waiting.shift();
        const painting = fetchFile(hit.thumbnail, signal).then((jpeg) => paint(canvas, jpeg));
        await painting.catch(({ status }) => canvas.replaceWith(status === 404 ? "Picture deleted" : "No picture"));
      }
    };
    Array.from({ length: THUMBNAIL_REQUESTS }, work);
  }

  item(hit, hits, isSubject) {
    const words = [
      element("b", "", nameOf(hit)),
      Object.assign(element("span", "", hit.source), { title: hit.source }),
      element("span", "quiet", element("time", "", startOf(hit)), element("span", "stay", ` ${stayOf(hit)}`)),
    ];
    const open = button(element("span", "view", element("canvas")), () => this.open(hit, hits), "hit");
    open.append(element("span", "words", ...words));
    const similar = button("Find similar", () => this.follow({ hit }), "small");
    similar.ariaLabel = `Find similar to ${nameOf(hit)}`;
    return Object.assign(element("li", "", open, similar), { ariaCurrent: isSubject ? "true" : null });
  }

  open(hit, hits) {
    const at = hits.indexOf(hit);
    const opening = (other) => (other ? () => this.open(other, hits) : null);
    openEvidence({
      title: [element("b", "", nameOf(hit)), ` ${stayOf(hit)}`],
      place: [placeOf(hit, true), hit.file, `frame ${hit.frame}`, `score ${hit.score.toFixed(2)}`].filter(Boolean).join(" · "),
      picture: hit.thumbnail,
      findEvent: (signal) => eventOf(hit, signal),
      neighbours: [["Previous", opening(hits[at - 1])], ["Next", opening(hits[at + 1])]],
      subject: { hit },
      isTracked: hit.track_id != null,
      serverTime: () => this.time,
    });
  }
}
