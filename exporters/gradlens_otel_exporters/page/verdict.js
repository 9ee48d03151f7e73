// The verdict, which the server works out, and whether it is still current.
const LEVELS = ["healthy", "recovered", "unknown", "warning", "critical"];
const TONES = new Map([["recovered", "warning"], ["unknown", "info"]]);

function paintVerdict(tone, headline, lines = [], origin = null) {
  $("verdict").className = tone;
  fill($("verdict"), [headline, lines, origin?.textContent], () => [
    element("h2", {}, headline),
    origin,
    ...lines.filter(([, text]) => text).map(([label, text]) => element("p", {}, element("b", {}, label), ` ${text}`)),
  ]);
}

function showVerdict() {
  if (isListing()) return showRuns();
  const { summary } = view, status = view.attempt || held ? null : contact.status, silent = isSilent();
  if (!summary && !silent && !status?.ended) return;
  // The process knows of its own trouble before the store does.
  const graver = status && (!summary || status.ended || LEVELS.indexOf(status.verdict.level) > LEVELS.indexOf(summary.verdict.level));
  const verdict = graver ? status.verdict : summary?.verdict, state = status?.state ?? summary?.attempt.state ?? "running";
  const lost = silent && state === "running";
  if (summary) showHeader(summary, lost ? "no contact" : state);
  if (lost) {
    const [headline, why] = silence();
    return paintVerdict("critical", headline, [
      ["", why],
      ["Until then:", verdict && verdict.level !== "healthy" && `${verdict.headline}.`],
    ]);
  }
  const { failure } = verdict, cause = !graver && summary.cause;
  paintVerdict(TONES.get(verdict.level) ?? verdict.level, verdict.headline, [
    ["", verdict.detail],
    ["Exception:", failure && [failure.type, failure.message].filter(Boolean).join(": ")],
    ["Last heard of:", state === "lost" && clockTime(1000 * summary.attempt.updated)],
    ["As of:", isFile && state === "running" && `${clockTime(1000 * held.written)}, when this report was written. The run had not ended.`],
    ...(cause ? advice(cause).slice(0, verdict.level === "recovered" ? 2 : 3) : []),
  ], cause ? originOf(cause) : null);
}

/** In place of a run that cannot be shown. Nothing of the last one may stay. */
function showNothing(headline, why) {
  view.summary = null;
  drawings.clear();
  for (const grid of document.querySelectorAll(".grid")) grid.watcher?.disconnect();
  for (const box of document.querySelectorAll("[data-of-run]")) {
    purge(box);
    box.replaceChildren();
    box.content = box.shown = null;
  }
  for (const section of document.querySelectorAll("main > section, #trouble")) section.hidden = section.id !== "verdict";
  document.title = `${view.run || given.run || "Report"} - gradlens-otel`;
  $("name").textContent = view.run || given.run || "gradlens-otel";
  $("about").textContent = "";
  $("mark-control").hidden = $("attempt-control").hidden = true;
  paintVerdict("info", headline, [["", why]]);
}
