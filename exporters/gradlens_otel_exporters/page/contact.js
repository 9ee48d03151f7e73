// Whether the server still answers, and how a live page learns of its run's end.
const CONTACT_SECONDS = 9; // without an answer, after which contact is lost
const contact = { last: Date.now(), askedAt: null, status: null, stranger: null, closed: false };
const visitor = Math.random().toString(36).slice(2);

/** Notes that an answer is awaited. Timers sleep in a hidden tab, so only an unanswered question counts. */
async function inContact(asking) {
  contact.askedAt ??= Date.now();
  try {
    const answer = await asking;
    Object.assign(contact, { last: Date.now(), askedAt: null });
    return answer;
  } catch (error) {
    if (error.refused && !given.live) Object.assign(contact, { last: Date.now(), askedAt: null });
    contact.closed = error.name !== "TimeoutError"; // a frozen process still has its port, and a dead one has not
    throw error;
  }
}

const isSilent = () => contact.stranger != null || (contact.askedAt != null && Date.now() - contact.askedAt > 1000 * CONTACT_SECONDS);

/** The headline and the reason, for a run that has not said that it ended. */
function silence() {
  const since = clockTime(contact.last);
  if (contact.stranger != null) return [`Contact lost since ${since}`, `This address now serves another run, ${contact.stranger}. Reload the page to see that one.`];
  if (!given.live) return [`Contact lost since ${since}`, "The server does not answer. This page keeps trying."];
  const rest = "This page keeps trying, and gradlens-otel serve shows what was stored.";
  return contact.closed
    ? [`The run is gone since ${since}`, `Its port has closed, and it told this page of no end. So it was killed, unless this page was asleep or a tunnel or the network was cut. ${rest}`]
    : [`The run has not answered since ${since}`, `Its port has not closed. So it is frozen or busy in one long call, or its host or the network is down. ${rest}`];
}

/** The server holds each question for a while, and answers at once when the run ends. That needs no timer. */
async function keepInContact() {
  for (;;) {
    try {
      const name = contact.stranger == null ? visitor : ""; // another run must not wait for this page
      const asking = get(`api/v1/page/contact?page=${name}`, { signal: AbortSignal.timeout(7000) }).then((status) => {
        contact.stranger = status.run === given.run ? null : status.run;
        if (contact.stranger != null) throw new Error("another run");
        return status;
      });
      const { news, ended } = (contact.status = await inContact(asking));
      if (news) hold(await library().catch(complain).then(() => get(`api/v1/page/whole?page=${visitor}`)));
      else if (held && !ended) hold(null); // it has been started again
      if (ended) await pause(1);
    } catch { // the verdict tells of it
      await pause(1);
    }
    showVerdict();
  }
}

/** From now on the page draws from `whole`, as a report does, or with null from the server again. */
function hold(whole) {
  held = whole;
  $("metrics").hidden = !!held;
  refresh().then(() => view.summary && showRecording()).catch(complain);
}
