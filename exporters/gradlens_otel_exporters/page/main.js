// The header, the ranks, the checkpoints, and the order in which things load.
const REFRESH_SECONDS = given.live ? 5 : 2;
let drawing = 0; // calls that are busy with the charts
let drawn = ""; // how far the run had come when they were last drawn

const isListing = () => !held && !given.live && !view.run;

function showHeader({ attempt, restarts = [], marks = [] }, state) {
  document.title = `${ownName()} - gradlens-otel`;
  $("name").textContent = ownName();
  $("about").textContent = [
    state,
    attempt.last_step != null && `step ${whole(attempt.last_step)}`,
    attempt.training && `${attempt.training} training`,
    attempt.objective && `judged by ${attempt.objective}`,
    attempt.world_size > 1 && `rank ${attempt.rank} of ${attempt.world_size}`,
    restarts.length && counted(restarts.length, "restart"),
    attempt.redone_steps && `${counted(attempt.redone_steps, "step")} lost to going back`,
    attempt.goodput != null && `goodput ${Math.round(100 * attempt.goodput)}%`,
  ].filter(Boolean).join(" · ");
  $("mark-control").hidden = !marks.length;
  offer($("mark"), [["", "all steps"], ...marks.map(([label]) => [label, label])], view.mark);
}

const showRanks = latestOnly(async () => {
  $("ranks-section").hidden = view.summary.attempt.world_size < 2 || (!!held && heldAttempt() !== held);
  if ($("ranks-section").hidden) return;
  const [{ ranks }] = await Promise.all([source().ranks(), library()]);
  return () => {
    const drawn = ranks.filter((one) => one.curves).map((one) => [one.rank, curvesOf(one)]);
    smallCharts($("rank-charts"), ["loss", "step_seconds"].map((name) => ({
      title: titled(name), legend: true,
      traces: drawn.flatMap(([rank, curves], place) => curves.get(name).map((piece, at) =>
        line(piece, `hsl(${(215 + 137 * place) % 360},65%,55%)`, { name: `rank ${rank}`, showlegend: !at, legendgroup: `${rank}` }))),
    })));
    $("ranks").replaceChildren(table(
      ["Rank", "Host", "State", "Last step", "Recent loss", "Recent seconds a step", "Incidents"],
      ranks.map((one) => [whole(one.rank), one.host, one.state, whole(one.last_step), figure(one.loss),
        figure(one.step_seconds), whole(one.incidents)]),
    ));
  };
});

function showCheckpoints({ checkpoints }) {
  $("checkpoints-section").hidden = !checkpoints.length;
  $("checkpoints").replaceChildren(table(["Step", "Health", "Saved", "Path"], [...checkpoints].reverse().map((one) => [
    whole(one.step),
    element("span", { className: `badge ${one.healthy ? "healthy" : "critical"}` }, one.healthy ? "healthy" : ["present", "unchecked"].includes(one.file) ? "unhealthy" : one.file),
    new Date(1000 * one.time).toLocaleString(), one.path ?? "withheld",
  ])));
}

async function showCharts() {
  const overview = showOverview().then(() => Object.assign(document.body.dataset, { overview: "drawn" }));
  await Promise.all([overview, showHeat(overview)]);
  if (view.summary) await showLayer();
}

/** The verdict and the lists. False if there is nothing to draw. */
async function showSummary() {
  const { run, attempt } = view, from = held;
  let summary;
  try {
    summary = await (held || given.live ? source().summary() : inContact(source().summary()));
  } catch (error) {
    if ((given.live && !attempt) || !error.refused) throw error;
    if (run === view.run) showNothing("This run cannot be shown", error.message);
    return false;
  }
  if (run !== view.run || attempt !== view.attempt || from !== held || (given.live && summary.run !== given.run)) return false;
  view.summary = summary;
  $("trouble").hidden = !summary.unstored;
  $("trouble").textContent = "This run is not being stored, so it has no charts. See the setting `store`, and the run's log.";
  showVerdict();
  showIncidents(summary);
  if (summary.unstored) return false;
  showTree(summary);
  showTiming(summary);
  showCheckpoints(summary);
  showAttempts(summary);
  const stepped = summary.last_step != null;
  if (!stepped) for (const name of ["overview", "heat", "more", "movers", "ranks"]) $(`${name}-section`).hidden = true;
  return stepped;
}

const progress = () => ["number", "state", "last_step"].map((name) => view.summary.attempt[name]).join(" ");

async function draw() {
  const now = progress();
  drawing++;
  try {
    for (const part of [showCharts, showParting, showMovers, showRanks]) view.summary && await part();
    drawn = now;
  } finally {
    drawing--;
  }
}

async function refresh() {
  if (await showSummary()) await draw();
}

function offerRuns() {
  const names = held ? [held.other?.run].filter(Boolean).map((run) => [run, run]) : listed.map((one) => [one.name, one.shown_as]);
  const others = names.filter(([name]) => name !== view.run);
  $("home").hidden = $("run-control").hidden = !!held || !view.run || !others.length;
  $("other-control").hidden = isListing() || !others.length;
  if (isListing()) return;
  offer($("run"), names, view.run);
  offer($("other"), [["", "nothing"], ...others], view.other);
}

/** Brings the page to a view, drawing only what has changed. */
async function show(next) {
  const changed = (...words) => words.some((word) => `${next[word]}` !== `${view[word]}`);
  const [run, charts, other, heat, layer, incident] = [["run", "attempt"], ["range", "mark"], ["other"], ["figure", "rows", "relative"], ["layer"], ["incident"]].map((words) => changed(...words));
  Object.assign(view, next, { summary: view.summary });
  offerRuns();
  if (run) {
    extent = drawn = null;
    $("recording").close();
    showNothing(isListing() ? "Reading the runs" : "Reading the run");
  }
  if (isListing()) {
    if ($("search").value !== view.search) $("search").value = view.search;
    if (run && Date.now() - listedAt > 1000) await listRuns();
    return isListing() && showRuns();
  }
  if (run) await refresh();
  else if (view.summary?.last_step == null) return;
  else if (charts || other) await Promise.all([showCharts(), other && showParting()]);
  else await Promise.all([heat && showHeat(), layer && showLayer()]);
  if (view.summary && (incident || run)) await showRecording();
}

async function start() {
  const first = readAddress(), listing = !held && !given.live && listRuns().then(offerRuns);
  $("metrics").hidden = !given.live;
  if (listing && !first.run) {
    await listing;
    if (listed.length === 1 && listed[0].alone) first.run = listed[0].name;
  }
  if (given.live) keepInContact();
  const shown = show(first);
  if (!isFile) setInterval(showVerdict, 500);
  keepFresh();
  await Promise.all([shown, listing]);
}

/** All parts are drawn again together, so that none falls behind, and less often if that takes long. */
async function keepFresh() {
  for (let due = 0; !isFile; ) {
    await pause(REFRESH_SECONDS);
    if (held || (document.hidden && given.live)) continue; // its contact is kept by a lighter question
    try {
      if (isListing()) {
        await listRuns();
        continue;
      }
      if (!(await showSummary()) || drawing || document.hidden || onPaper() || drawn === progress()) continue;
      const began = Date.now();
      if (began > due || view.summary.attempt.state !== "running") draw().catch(complain).finally(() => (due = 4 * Date.now() - 3 * began));
    } catch (error) {
      complain(error);
    }
  }
}

const onChange = (id, changes) => $(id).addEventListener("change", () => go(changes($(id).value)));
onChange("run", only);
onChange("attempt", (attempt) => ({ attempt, range: null, incident: "" }));
onChange("relative", () => ({ relative: $("relative").checked ? "1" : "" }));
for (const word of ["other", "mark", "figure", "rows"]) onChange(word, (value) => ({ [word]: value }));
$("search").oninput = () => go({ search: $("search").value }, true);
$("home").onclick = linkTo("", "").onclick;
$("whole").onclick = () => go({ range: null });
$("zoom").onchange = () => {
  const range = [$("first"), $("last")].map((end, at) => (end.value === "" ? extent?.[at] : +end.value));
  if (range[0] < range[1]) go({ range });
};
$("recording").onclose = () => view.summary && view.incident && !$("recording").open && go({ incident: "" });
addEventListener("popstate", () => show(readAddress()).catch(complain));
start().catch(complain).finally(() => {
  document.body.dataset.ready = "yes";
});
