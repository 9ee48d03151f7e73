// The verdict, which the server works out, and whether it is still current.
const LEVELS = ["healthy", "recovered", "unknown", "warning", "critical"];
const TONES = new Map([["recovered", "warning"], ["unknown", "info"]]);
const CONTACT_SECONDS = 9; // without an answer, after which contact is lost
const contact = { last: Date.now(), askedAt: null, status: null, stranger: null };
const clockTime = (milliseconds) => new Date(milliseconds).toLocaleString();

/** Notes that an answer is awaited. Timers sleep in a hidden tab, so only an unanswered question counts. */
async function inContact(asking) {
  contact.askedAt ??= Date.now();
  try {
    const answer = await asking;
    Object.assign(contact, { last: Date.now(), askedAt: null });
    return answer;
  } catch (error) {
    if (error.refused && !given.live) Object.assign(contact, { last: Date.now(), askedAt: null });
    throw error;
  }
}

function paintVerdict(tone, headline, lines = []) {
  const box = $("verdict"), content = JSON.stringify([tone, headline, lines]);
  if (box.content === content) return;
  Object.assign(box, { content, className: tone });
  box.replaceChildren(
    element("h2", {}, headline),
    ...lines.filter(([, text]) => text).map(([label, text]) => element("p", {}, element("b", {}, label), ` ${text}`)),
  );
}

function showVerdict() {
  if (isListing()) return showRuns();
  const { summary } = view, { stranger } = contact, status = view.attempt ? null : contact.status;
  const silent = stranger != null || (contact.askedAt != null && Date.now() - contact.askedAt > 1000 * CONTACT_SECONDS);
  if (!summary && !silent) return;
  // The process knows of its own trouble before the store does.
  const graver = status && (!summary || LEVELS.indexOf(status.verdict.level) > LEVELS.indexOf(summary.verdict.level));
  const verdict = graver ? status.verdict : summary?.verdict, state = status?.state ?? summary?.attempt.state ?? "running";
  const lost = silent && state === "running";
  if (summary) showHeader(summary, lost ? "no contact" : state);
  if (lost) {
    return paintVerdict("critical", `Contact lost since ${clockTime(contact.last)}`, [
      ["", stranger != null ? `This address now serves another run, ${stranger}. Reload the page to see that one.`
        : given.live ? "The run has ended, was killed or is frozen, or the network is down. This page keeps trying, "
          + "and `gradlens-otel serve` shows what was stored." : "The server does not answer. This page keeps trying."],
      ["Until then:", verdict && verdict.level !== "healthy" && `${verdict.headline}.`],
    ]);
  }
  const { failure } = verdict, cause = !graver && summary.cause;
  paintVerdict(TONES.get(verdict.level) ?? verdict.level, verdict.headline, [
    ["", verdict.detail],
    ["Exception:", failure && [failure.type, failure.message].filter(Boolean).join(": ")],
    ["Last heard of:", state === "lost" && clockTime(1000 * summary.attempt.updated)],
    ["As of:", held && state === "running" && `${clockTime(1000 * held.written)}, when this report was written. The run had not ended.`],
    ["Layer:", cause?.explanation?.first_layer != null && cause.layer == null && `It began in ${named(cause.explanation.first_layer)}.`],
    ...(cause ? advice(cause).slice(0, verdict.level === "recovered" ? 2 : 3) : []),
  ]);
}

/** In place of a run that cannot be shown. Nothing of the last one may stay. */
function showNothing(headline, why) {
  view.summary = null;
  for (const section of document.querySelectorAll("main > section, #trouble")) section.hidden = section.id !== "verdict";
  document.title = `${view.run || given.run || "Report"} - gradlens-otel`;
  $("name").textContent = view.run || given.run || "gradlens-otel";
  $("about").textContent = "";
  $("mark-control").hidden = $("attempt-control").hidden = true;
  paintVerdict("info", headline, [["", why]]);
}

async function keepInContact() {
  for (;;) {
    try {
      const asking = get("api/v1/status", { signal: AbortSignal.timeout(5000) }).then((status) => {
        contact.stranger = status.run === given.run ? null : status.run;
        if (contact.stranger != null) throw new Error("another run");
        return status;
      });
      contact.status = await inContact(asking);
    } catch { /* the verdict tells of it */ }
    showVerdict();
    await pause(2);
  }
}
