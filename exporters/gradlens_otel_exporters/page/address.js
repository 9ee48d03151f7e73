// The whole view is in the address, so that a link shows a colleague the same thing, and Back works.
// A report is a file, so it uses the part after the #.
const WORDS = ["run", "attempt", "other", "mark", "layer", "figure", "rows", "relative", "incident", "search", "sort"];

function readAddress() {
  const found = new URLSearchParams(isFile ? location.hash.slice(1) : location.search);
  const range = ["from", "to"].map((end) => parseFloat(found.get(end)));
  const said = Object.fromEntries(WORDS.map((word) => [word, found.get(word) ?? ""]));
  if (isFile && !found.has("other")) said.other = held.other?.run ?? "";
  return { ...said, range: range[0] < range[1] ? range : null };
}

function addressOf(shown) {
  const words = WORDS.filter((word) => shown[word] || (word === "other" && held?.other)).map((word) => [word, shown[word] ?? ""]);
  const ends = shown.range ? [["from", shown.range[0]], ["to", shown.range[1]]] : [];
  return `${isFile ? "#" : "?"}${new URLSearchParams([...words, ...ends])}`;
}

/** Changes the view. With `replace`, Back passes over this change. */
function go(changes, replace = false) {
  const next = { ...view, ...changes };
  try {
    if (addressOf(next) !== addressOf(view)) history[replace ? "replaceState" : "pushState"](null, "", addressOf(next));
  } catch { /* a notebook's frame has no address */ }
  return show(next).catch(complain);
}

/** What the address holds of nothing but a run. */
const only = (run) => ({ ...Object.fromEntries(WORDS.map((word) => [word, ""])), range: null, run });

function linkTo(run, text) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(only(run));
  };
  return element("a", { href: addressOf(only(run)), onclick }, text);
}
