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

function button(text, action) {
  return Object.assign(element("button", "", text), { onclick: action });
}

const faint = (text) => element("span", "faint", text);
const pathOf = (tensor) => tensor.path ?? tensor.key;
const grouped = new Intl.NumberFormat("en-US").format;
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  return part && share < 0.1 ? "<0.1%" : part < whole && share > 99.9 ? ">99.9%" : `${share.toFixed(1)}%`;
}

// This rounds as Python does, so that the page and the terminal agree.
const oneDecimal = new Intl.NumberFormat("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false }).format;

function byteSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${power ? oneDecimal(bytes / 1024 ** power) : bytes} ${unit}`;
}

// The bar of shares in the heading. Each part is its name, its colour, its amount and a label.
function drawShares(parts) {
  for (const [name, colour, amount, label] of parts) {
    const share = element("span", colour);
    share.style.flex = `${amount} 0 2px`;
    byId("shares").append(share);
    byId("legend").append(element("span", "", element("span", `dot ${colour}`), name, faint(` ${label}`)));
  }
}

// A browser may refill the controls after Back without telling the page. So the page keeps their
// values in the history itself, and sets them and calls `apply` whenever it is shown.
function watchControls(apply, activeTree) {
  const controls = [...document.querySelectorAll("input, select")];
  const field = (control) => (control.type === "checkbox" ? "checked" : "value");
  const values = () => controls.map((control) => control[field(control)]);
  const initial = values();
  // The first Enter after typing stays on the first hit, and later ones go through the others.
  let isTyped = false;
  byId("search").onkeydown = ({ key, shiftKey }) => {
    const tree = activeTree();
    if (key !== "Enter" || !tree.hits) return;
    tree.choose(tree.hit(isTyped ? 0 : shiftKey ? -1 : 1));
    isTyped = false;
  };
  for (const control of controls) {
    control.autocomplete = "off";
    control.oninput = () => {
      isTyped = true;
      apply();
      history.replaceState({ title: document.title, values: values() }, "");
    };
  }
  onpageshow = () => {
    // The file may since have been replaced by another checkpoint's page.
    const kept = history.state?.title === document.title ? history.state.values : initial;
    controls.forEach((control, at) => (control[field(control)] = kept[at]));
    for (const select of controls.filter((control) => control.selectedIndex < 0)) select.selectedIndex = 0;
    apply();
  };
}

// What a key does in any tree: returns the row to go to, having opened or closed `current`.
function steer(event, { rows, current, isOpen, setOpen }) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const at = rows.indexOf(current);
  const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Home: -Infinity, End: Infinity };
  const go = (step) => rows[Math.max(0, Math.min(at + step, rows.length - 1))];
  if (!(event.key in steps) && !["ArrowLeft", "ArrowRight", "Enter", " "].includes(event.key)) return undefined;
  event.preventDefault();
  if (event.key in steps || at < 0) return go(steps[event.key] ?? 1);
  const open = current.children.length > 0 && isOpen(current);
  if (event.key === "ArrowLeft" && !open) return rows.includes(current.parent) ? current.parent : current;
  if (event.key === "ArrowRight" && open) return go(1);
  setOpen(current, !open);
  return current;
}
