// The searchable tree. Only the rows in view exist, so its cost does not grow with the checkpoint.

const ROW = 24;
let rows = [];
// While a search is on: the scopes that lead to a hit, which start open, and those since closed.
let hits = null;
let closed = new Set();

const isOpen = (scope) => (hits ? !closed.has(scope) : scope.open);

function listRows() {
  const bySize = byId("by-size").checked;
  rows = [];
  (function visit(scope) {
    const children = hits ? scope.children.filter((child) => hits.has(child)) : [...scope.children];
    if (bySize) children.sort((a, b) => b.bytes - a.bytes);
    for (const child of children) {
      rows.push(child);
      if (isOpen(child)) visit(child);
    }
  })(root);
  byId("rows").style.height = `${rows.length * ROW}px`;
  drawRows();
}

function drawRows() {
  const first = Math.max(0, Math.floor(byId("tree").scrollTop / ROW) - 5);
  const shown = rows.slice(first, first + Math.ceil(byId("tree").clientHeight / ROW) + 10);
  byId("rows").replaceChildren(...shown.map((scope, at) => treeRow(scope, first + at)));
}

function treeRow(scope, position) {
  const { tensor, children } = scope;
  const arrow = children.length ? (isOpen(scope) ? "▾" : "▸") : "";
  const label = element("span", "label", scope.name);
  if (tensor?.name) label.append(element("span", "faint", tensor.name));
  if (tensor?.tiedTo) label.append(element("span", "faint", "(tied)"));
  const flag = tensor?.flag || (scope.flagged && !isOpen(scope) ? `${scope.flagged} flagged` : "");
  const row = element("div", "row", element("span", "arrow", arrow));
  if (tensor) row.append(element("span", `dot ${tensor.role}`));
  row.append(label);
  if (flag) row.append(element("span", "flag", flag));
  row.append(
    element("span", "kind", tensor ? `${tensor.dtype} ${tensor.shape}` : counted(scope.count, "tensor")),
    histogram(tensor, "spark"),
    element("span", "bytes", byteSize(tensor && isOpen(scope) ? tensor.bytes : scope.bytes)),
  );
  row.setAttribute("role", "treeitem");
  row.setAttribute("aria-level", scope.depth + 1);
  row.setAttribute("aria-selected", scope === selected);
  if (children.length) row.setAttribute("aria-expanded", isOpen(scope));
  row.title = tensor ? tensor.key : fullName(scope);
  row.style.top = `${position * ROW}px`;
  row.style.paddingLeft = `${8 + 14 * scope.depth}px`;
  row.onclick = () => {
    setOpen(scope, !isOpen(scope));
    select(scope);
  };
  return row;
}

function setOpen(scope, open) {
  if (!hits) scope.open = open;
  else if (open) closed.delete(scope);
  else closed.add(scope);
}

function reveal(scope) {
  for (let at = scope.parent; at; at = at.parent) setOpen(at, true);
  listRows();
  const view = byId("tree");
  const top = rows.indexOf(scope) * ROW;
  if (top >= 0 && (top < view.scrollTop || top + ROW > view.scrollTop + view.clientHeight)) {
    view.scrollTop = top - view.clientHeight / 2;
    drawRows();
  }
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const onlyFlagged = byId("only-flagged").checked;
  const found = data.tensors.filter((t) => {
    t.text ??= [t.key, t.path, t.name, t.dtype, t.shape, t.role, t.flag].join(" ").toLowerCase();
    return (t.flag || !onlyFlagged) && words.every((word) => t.text.includes(word));
  });
  hits = words.length || onlyFlagged ? new Set(found.flatMap((t) => lineage(t.scope))) : null;
  closed = new Set();
  const bytes = found.reduce((sum, tensor) => sum + tensor.bytes, 0);
  const among = hits ? `${grouped(found.length)} of ` : "";
  byId("found").textContent = `${among}${counted(root.count, "tensor")}, ${byteSize(bytes)}`;
  byId("tree").scrollTop = 0;
  listRows();
  drawTreemap();
}

function steer(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const open = { ArrowRight: true, ArrowLeft: false }[event.key];
  if (step) select(rows[rows.indexOf(selected) + step] ?? selected);
  else if (open !== undefined && selected !== root) {
    setOpen(selected, open);
    select(selected);
  } else return;
  event.preventDefault();
}

// Open scopes breadth first while the rows fit on a screen.
function openFirstScreen() {
  let count = root.children.length;
  const queue = [...root.children];
  for (const scope of queue) {
    if (count + scope.children.length > 32) continue;
    scope.open = true;
    count += scope.children.length;
    queue.push(...scope.children);
  }
}
