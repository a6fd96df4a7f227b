// The data, and the few helpers that every view uses. Text only ever goes into text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const grouped = new Intl.NumberFormat("en-US").format;
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  return part && share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`;
}

function byteSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${power ? (bytes / 1024 ** power).toFixed(1) : bytes} ${unit}`;
}

function number(value) {
  if (typeof value !== "number") return value;
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return plain ? String(Number(value.toPrecision(4))) : value.toExponential(2);
}

function flagOf(tensor) {
  if (tensor.damage) return "damaged";
  return tensor.stats?.nan ? "NaN" : tensor.stats?.inf ? "inf" : "";
}

// A scope arrives as [name, the number of its tensor or -1, ...children].
function buildScope([name, index, ...rest], parent) {
  const tensor = data.tensors[index];
  const scope = { name, parent, tensor, depth: parent ? parent.depth + 1 : -1, open: !parent };
  Object.assign(scope, { count: 0, size: 0, bytes: 0, flagged: 0, roles: {} });
  scope.children = rest.map((child) => buildScope(child, scope));
  if (tensor) {
    tensor.scope = scope;
    tensor.flag = flagOf(tensor);
    for (let at = scope; at; at = at.parent) {
      at.count += 1;
      at.size += tensor.size;
      at.bytes += tensor.bytes;
      at.flagged += tensor.flag ? 1 : 0;
      at.roles[tensor.role] = (at.roles[tensor.role] || 0) + tensor.bytes;
    }
  }
  return scope;
}

const root = buildScope(data.tree, null);
let selected = root;

function lineage(scope) {
  return scope.parent ? [...lineage(scope.parent), scope] : [];
}

const fullName = (scope) => lineage(scope).map((each) => each.name).join(" / ");

function histogram(tensor, className) {
  const counts = tensor?.stats?.histogram?.counts ?? [];
  const most = Math.max(...counts);
  const slots = Math.max(counts.length, 9);
  const first = (slots - counts.length) / 2;
  // A bin that holds anything stays visible, since outliers are what people look for.
  const bars = counts.map((count, at) =>
    count ? `M${first + at} 100v${-Math.max(className ? 6 : 1.5, (100 * count) / most)}h.9V100z` : "");
  const fill = `var(--${tensor?.flag ? "bad" : tensor?.role ?? "other"})`;
  const frame = { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none", class: className };
  return drawn("svg", frame, drawn("path", { d: bars.join(""), fill }));
}
