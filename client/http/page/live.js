// The status page's main loop: poll the server, then draw.

const POLL_MS = 1000;
const LIST_EVERY_S = 3; // the list of incidents can be long, and most faults show in the status first
const STALE_S = 5;

const server = new Server();
const known = {
  state: "connecting",
  status: null, // only while it is fresh
  problem: "",
  respondedAt: null,
  listedAt: 0,
  points: [],
  incidents: [],
  opened: null, // the id in the address, with its `incident` or with `isMissing`
};
let wake = () => {};

const nowS = () => Date.now() / 1000;

async function poll() {
  const triedKey = server.key;
  try {
    const [status, points] = await Promise.all([
      server.get("status"),
      server.get(`history?after=${known.points.at(-1)?.time ?? 0}`),
    ]);
    const hasChanged = status.state !== known.state || status.epoch !== known.status?.epoch;
    if (hasChanged || status.state !== "serving" || nowS() - known.listedAt >= LIST_EVERY_S) {
      known.incidents = await server.get("incidents");
      known.listedAt = nowS();
    }
    await fetchOpened();
    const all = [...known.points, ...points];
    known.points = all.filter((point) => point.time >= all.at(-1).time - HISTORY_S);
    Object.assign(known, { state: status.state, status, respondedAt: nowS() });
  } catch (error) {
    const state = error.status !== 401 ? "gone" : triedKey ? "rejected" : "locked";
    Object.assign(known, { state, status: null, problem: error.message });
  }
}

/** An incident is rewritten when its recovery ends, and then its summary grows. */
async function fetchOpened() {
  const { opened } = known;
  if (!opened) return;
  const brief = known.incidents.find(({ id }) => id === opened.id);
  if (opened.incident && (!brief || brief.summary === opened.incident.summary)) return;
  try {
    opened.incident = await server.get(`incidents/${encodeURIComponent(opened.id)}`);
    opened.view = incidentView(opened.incident);
  } catch (error) {
    if (error.status !== 404) throw error;
    opened.isMissing = true;
  }
}

function draw() {
  const { state, status, points, incidents, opened } = known;
  const isLocked = state === "locked" || state === "rejected";
  const subject = opened?.incident ? [headline(opened.incident)] : [];
  document.title = [...subject, describeState(state).name, "Lockstep"].join(" · ");
  show(byId("state"), stateView(state));
  show(byId("vitals"), vitalsView(status));
  show(byId("notice"), noticeView(known));
  if (byId("key-form").hidden === isLocked) {
    byId("key-form").hidden = !isLocked;
    byId("key").focus();
  }
  byId("opened").hidden = isLocked || !opened;
  byId("overview").hidden = isLocked || Boolean(opened) || state === "connecting";
  if (opened) return drawOpened(opened);
  byId("overview").classList.toggle("stale", !status);
  show(byId("ranks"), ranksView(status, points));
  show(byId("incidents"), incidentsView(incidents, Boolean(status)));
  show(byId("plots"), plotsView(points, incidents, Boolean(status)));
}

/** The view stays as it is until the incident changes, with whatever the reader has unfolded. */
function drawOpened({ id, view, isMissing }) {
  const missing = `This server has no incident ${id}. If it is from an earlier run, \`lockstep incidents\` has it.`;
  if (!view) show(byId("incident"), el("p.quiet", isMissing ? prose(missing) : "Waiting for the server."));
  else if (!view.isConnected) byId("incident").replaceChildren(view);
}

function followAddress() {
  const id = new URLSearchParams(location.hash.slice(1)).get("incident");
  known.opened = id ? { id } : null;
  draw();
  wake();
}

addEventListener("hashchange", followAddress);

// A hidden tab or a sleeping computer hardly polls, so what it knows may be old.
document.addEventListener("visibilitychange", () => {
  if (known.status && nowS() - known.respondedAt > STALE_S) Object.assign(known, { state: "connecting", status: null });
  draw();
  wake();
});

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  server.useKey(byId("key").value);
  byId("key").value = "";
  wake();
});

followAddress();
for (;;) {
  const pause = new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, POLL_MS);
  });
  await poll();
  draw();
  await pause;
}
