// The verdict, which the server works out, and whether it is still current.
const LEVELS = ["healthy", "recovered", "unknown", "warning", "critical"];
const TONES = new Map([["recovered", "warning"], ["unknown", "info"]]);

/** `lines` are pairs of a label and a text, or elements. */
function paintVerdict(tone, headline, lines = [], level = "") {
  const parts = lines.filter((one) => one && (!Array.isArray(one) || one[1]));
  $("verdict").className = tone;
  fill($("verdict"), [headline, level, parts.map((one) => one.textContent ?? one)], () => {
    const heading = element("h2", {}, headline);
    if (level) heading.dataset.level = level;
    return [heading, ...parts.map((one) => (Array.isArray(one) ? element("p", {}, element("b", {}, one[0]), ` ${one[1]}`) : one))];
  });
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
  const origin = cause && originOf(cause), apart = cause && ["failed", "lost"].includes(state); // the headline is of the end
  paintVerdict(TONES.get(verdict.level) ?? verdict.level, verdict.headline, [
    !apart && origin,
    ["", verdict.detail],
    [/^SIG[A-Z\d]+$/.test(failure?.type) ? "Signal:" : "Exception:", failure && [failure.type, failure.message].filter(Boolean).join(": ")],
    ["Last heard of:", state === "lost" && clockTime(1000 * summary.attempt.updated)],
    ["As of:", isFile && state === "running" && `${clockTime(1000 * held.written)}, when this report was written. The run had not ended.`],
    apart && element("h3", {}, `The open incident: ${titleOf(cause)} at step ${whole(cause.step)}`),
    apart && origin,
    ...(cause ? advice(cause).slice(0, verdict.level === "recovered" ? 2 : 3) : []),
  ], verdict.level);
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
