// The details of what is selected: its key, its facts and its histogram.

function definitions(pairs) {
  const list = element("dl", "");
  for (const [term, value] of pairs) {
    if (value) list.append(element("dt", "", term), element("dd", "", value));
  }
  return list;
}

const lines = (items) => items?.length > 0 && element("div", "lines", ...items.map((item) => element("div", "", item)));

function copyable(text) {
  const code = element("code", "", text);
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    // Where the browser keeps the clipboard from a page, the text is at least selected.
    const written = navigator.clipboard?.writeText(text) ?? Promise.reject();
    copy.textContent = await written.then(() => "Copied", () => "Selected");
  });
  return element("div", "copyable", code, copy);
}

function number(value, digits = 4) {
  if (typeof value !== "number") return value;
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 10 ** Math.max(6, digits));
  return isPlain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 1).replace(/\.?0+e/, "e");
}

// Enough digits to tell apart the ends of a tensor's range, and the edges of its bins.
function digitsFor({ min, max }) {
  const ratio = Math.max(-min, +max) / (max - min);
  return ratio === Infinity ? 7 : Math.min(17, Math.max(4, Math.ceil(Math.log10(ratio || 1)) + 3));
}

function pathFacts(tensor) {
  const ties = new Set(tensor.tiedTo);
  const others = [...(tensor.otherPaths ?? []).filter((path) => !ties.has(path)), ...(tensor.hasMorePaths ? ["and more, too many to list"] : [])];
  return [["tied to", lines(tensor.tiedTo)], ["also listed at", lines(others)]];
}

function histogram(tensor, className) {
  const counts = tensor?.stats?.histogram?.counts ?? [];
  const most = Math.max(...counts);
  const slots = className ? Math.max(counts.length, 9) : counts.length;
  const first = (slots - counts.length) / 2;
  // A bin that holds anything stays visible, since outliers are what people look for.
  const bars = counts.map((count, at) =>
    count ? `M${first + at} 100v${-Math.max(className ? 6 : 1.5, (100 * count) / most)}h.9V100z` : "");
  const fill = `var(--${tensor?.flags?.length ? "bad" : tensor?.role ?? "other"})`;
  const frame = { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none", class: className };
  return drawn("svg", frame, drawn("path", { d: bars.join(""), fill }));
}

// Each bin's range and count. A bin holds its lower edge, and not its upper.
function binsOf({ stats }) {
  const { start, width, counts } = stats.histogram;
  const digits = digitsFor(stats);
  const edge = (at) => number(Math.min(2 * (start / 2 + at * (width / 2)), Number.MAX_VALUE), digits);
  const isOneValue = stats.min === stats.max || (typeof stats.min === "string" && width === 1);
  const range = (at) => (stats.min === stats.max ? number(stats.min, digits) : isOneValue ? String(start + at) : `${edge(at)} to ${edge(at + 1)}`);
  return counts.map((count, at) => ({ count, range: range(at), ends: isOneValue ? [range(at), range(at)] : [edge(at), edge(at + 1)] }));
}

function histogramFigure(tensor) {
  const bins = binsOf(tensor);
  const tell = ({ count, range }) => `${counted(count, "value")}: ${range}`;
  const tallest = `tallest bar: ${counted(Math.max(...bins.map((bin) => bin.count)), "value")}`;
  const reading = element("p", "faint", tallest);
  const picture = histogram(tensor, "");
  picture.onpointermove = picture.onpointerdown = ({ clientX }) => {
    const { left, width } = picture.getBoundingClientRect();
    reading.textContent = tell(bins[Math.min(bins.length - 1, Math.max(0, Math.floor((bins.length * (clientX - left)) / width)))]);
  };
  picture.onpointerleave = ({ pointerType }) => pointerType === "mouse" && (reading.textContent = tallest);
  const ends = [bins[0].ends[0], bins.at(-1).ends[1]].map((end) => element("span", "", end));
  return element("figure", "", reading, picture, element("figcaption", "", ...ends));
}

function binCounts(tensor) {
  const filled = binsOf(tensor).filter((bin) => bin.count);
  const counts = lines(filled.map((bin) => `${bin.range}: ${grouped(bin.count)}`));
  return element("details", "", element("summary", "", `counts of ${counted(filled.length, "bin")}`), counts);
}

const panel = (title, facts) => element("div", "", element("h2", "", title), definitions(facts));
