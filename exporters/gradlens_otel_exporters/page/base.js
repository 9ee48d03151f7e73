// Elements and numbers. Text from a run only ever becomes a text node.
const given = JSON.parse(document.getElementById("given").textContent);
const isFile = !!given.held;
let held = given.held; // a report holds its figures, and so does a live page once its run has ended
const view = { summary: null }; // and all that the address says
const named = (layer) => (/^\d/.test(layer) ? `layer ${layer}` : layer); // a bare number would not read as one

const $ = (id) => document.getElementById(id);

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

/** Fills a box anew only when what it shows has changed, since that would lose a selection or the focus. */
function fill(box, shown, make) {
  const content = JSON.stringify(shown);
  if (box.content === content) return;
  const buttons = () => [...box.querySelectorAll("button, summary")], focused = buttons().indexOf(document.activeElement);
  box.replaceChildren(...make().filter(Boolean));
  box.content = content;
  buttons()[focused]?.focus({ preventScroll: true });
}

function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
}

function offer(select, options, chosen) {
  const values = JSON.stringify(options);
  if (select.dataset.values !== values) { // replacing them would close an open list
    select.dataset.values = values;
    select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  }
  select.value = chosen;
}

const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en-US"));
const clockTime = (milliseconds) => new Date(milliseconds).toLocaleString();
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value) {
  if (value == null || Number.isNaN(value)) return "–";
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5) ? value.toExponential(2) : String(+value.toPrecision(4));
}

const TITLES = new Map([["grad_norm", "Gradient norm"], ["nonfinite", "NaN or infinity"]]);

function titled(name) {
  if (name.startsWith("metric.")) return name.slice("metric.".length);
  const words = name.replaceAll("_", " ").replace(/\brms\b/, "RMS");
  return TITLES.get(name) ?? words[0].toUpperCase() + words.slice(1);
}

function decoded(text, Numbers = Float64Array) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
  return new Numbers(bytes.buffer);
}

/** A map from each curve's name to its pieces. */
function curvesOf(answer) {
  const piece = ({ x, y, ...more }) => ({ x: decoded(x), y: decoded(y), ...more });
  return new Map(answer.curves.map(([name, pieces]) => [name, pieces.map(piece)]));
}

function matrixOf({ layers, x, z }) {
  const steps = decoded(x), values = decoded(z, Float32Array);
  return { layers, steps, rows: layers.map((_, row) => values.subarray(row * steps.length, (row + 1) * steps.length)) };
}

/** Whether the chosen mark covers a step. */
function markFilter() {
  const spans = view.summary.marks.find(([label]) => label === view.mark)?.[1];
  return spans ? (step) => spans.some(([first, last]) => first <= step && step <= last) : () => true;
}
