// The page of two checkpoints. Selecting a row in one tree shows its counterparts in the other.

const STATUSES = Object.keys(data.statuses);
const MOST_LISTED = 60;

const trees = ["left", "right"].map((id, side) =>
  new Tree(byId(id), data.sides[side], { cells: (...row) => cells(side, ...row), onSelect: (scope) => select(side, scope) }));
const [left, right] = trees;

for (const tensor of left.tensors) tensor.links = [];
for (const tensor of right.tensors) {
  tensor.links = tensor.sources.map((number) => left.tensors[number]);
  for (const source of tensor.links) source.links.push(tensor);
}
for (const tree of trees) tree.order = (a, b) => a.rank - b.rank || b.amount - a.amount;

// Give each scope the statuses of those of `tensors` that lie in it, and the most urgent as its rank.
function sumUp(tree, tensors) {
  (function clear(scope) {
    Object.assign(scope, { statuses: {}, rank: STATUSES.length, amount: 0 }).children.forEach(clear);
  })(tree.root);
  for (const tensor of tensors) {
    for (const scope of [tree.root, ...lineage(tensor.scope)]) {
      scope.statuses[tensor.status] = (scope.statuses[tensor.status] ?? 0) + 1;
      scope.rank = Math.min(scope.rank, STATUSES.indexOf(tensor.status));
      scope.amount = Math.max(scope.amount, tensor.amount);
    }
  }
}

const badge = (status, count) => element("span", `flag ${data.statuses[status]}`, count ? `${grouped(count)} ${status}` : status);

function cells(side, scope, members) {
  const { tensor } = scope;
  const worst = STATUSES[scope.rank];
  if (!tensor) {
    const sum = (amount) => members.reduce((total, member) => total + amount(member), 0);
    return [element("span", "kind", counted(sum((each) => each.count), "key")), badge(worst, sum((each) => each.statuses[worst]))];
  }
  const hidden = worst !== tensor.status && !trees[side].isOpen(scope) ? [badge(worst, scope.statuses[worst])] : [];
  return [element("span", "kind", `${tensor.note && `${tensor.note} · `}${tensor.dtype} ${tensor.shape}`), ...hidden, badge(tensor.status)];
}

// The tensors at the same place in the other members of the folds that this one lies in.
function twinsOf(tensor) {
  let found = [lineage(tensor.scope)[0].parent];
  for (const scope of lineage(tensor.scope)) {
    const names = new Set((scope.fold?.members ?? [scope]).map((each) => each.name));
    found = found.flatMap((parent) => parent.children.filter((child) => names.has(child.name)));
  }
  return found.map((scope) => scope.tensor).filter((each) => each && each !== tensor);
}

function listed(side, tensors, describe) {
  const links = tensors.slice(0, MOST_LISTED).map((tensor) => button(describe(tensor), () => {
    trees[side].view.focus({ preventScroll: true });
    trees[side].choose(tensor.scope);
  }));
  return lines([...links, ...(tensors.length > MOST_LISTED ? [`and ${grouped(tensors.length - MOST_LISTED)} more`] : [])]);
}

function pairings(side, tensors) {
  return listed(side, tensors, (tensor) => {
    const others = tensor.links.map(pathOf).join(["open", "candidate"].includes(tensor.status) ? " or " : ", ");
    const link = others && others !== pathOf(tensor) ? ` ${side ? "←" : "→"} ${others}` : "";
    return `${pathOf(tensor)}${link} (${tensor.note || tensor.status})`;
  });
}

function panels(side, scope) {
  const { tensor } = scope;
  if (!tensor) {
    const counts = STATUSES.filter((status) => scope.statuses[status]).map((status) => [status, grouped(scope.statuses[status])]);
    const inside = tensorsIn(scope).sort((a, b) => trees[side].order(a.scope, b.scope));
    return [panel(fullName(scope), counts), element("div", "", pairings(side, inside))];
  }
  const findings = side || !tensor.links.length ? tensor.facts : tensor.links.length === 1 ? tensor.links[0].facts : [];
  const own = panel(pathOf(tensor), [
    ["key", copyable(tensor.key)],
    ["status", badge(tensor.status)],
    ...findings.map(([term, text]) => [term, Array.isArray(text) ? copyable(`${text.join("\n")}\n`) : text]),
    ["name", tensor.name],
    ["type", `${tensor.dtype} ${tensor.shape}`],
    pathFacts(tensor)[0],
  ]);
  const others = definitions([
    [`${tensor.status === "open" ? "candidates " : ""}in ${data.names[1 - side]}`, listed(1 - side, tensor.links, (each) => `${pathOf(each)}, ${each.dtype} ${each.shape}`)],
    ["in its repeats", pairings(side, twinsOf(tensor))],
  ]);
  return [own, element("div", "", others)];
}

function select(side, scope) {
  const [tree, other] = [trees[side], trees[1 - side]];
  const links = scope ? (scope.tensor ? [scope.tensor] : tensorsIn(scope)).flatMap((tensor) => tensor.links) : [];
  Object.assign(tree, { selected: scope, linked: new Set() });
  Object.assign(other, { selected: null, linked: new Set(links.map((tensor) => tensor.scope)) });
  tree.reveal(scope ?? tree.root);
  other.reveal(links[0]?.scope ?? other.root);
  byId("detail").replaceChildren(...(scope ? panels(side, scope) : [panel("No key matches", [])]));
}

// Each tree keeps its own hits, and the counterparts of the other's.
function applyControls() {
  const [search, status] = [parseSearch(byId("search").value), byId("status").value];
  const test = (tensor) => (!status || tensor.status === status) && (!search || search(tensor));
  const keeps = (tensor) => test(tensor) || tensor.links.some(test);
  for (const tree of trees) {
    tree.isFolded = byId("fold").checked;
    sumUp(tree, tree.tensors.filter(keeps));
    tree.filter(search || status ? keeps : null);
    tree.view.nextElementSibling.textContent = tree.tally("key");
  }
  const [first, second] = trees.map((tree) => tree.hit());
  const side = first && (!second || (isApart(first.tensor) && first.rank < second.rank)) ? 0 : 1;
  select(side, side ? second : first);
}

const isUrgent = (scope) => !["good", "other"].includes(data.statuses[STATUSES[scope.rank]]);
document.querySelector("h1").textContent = data.heading;
// A key on the left counts only if no key on the right stands for it.
const isApart = (tensor) => !tensor.links.length && tensor.status !== "undecided";
const totals = STATUSES.map((status) => [status, [...left.tensors.filter(isApart), ...right.tensors]
  .filter((tensor) => tensor.status === status).length]).filter(([, count]) => count);
drawShares(totals.map(([status, count]) => [status, data.statuses[status], count, grouped(count)]));
byId("status").append(...totals.map(([status]) => element("option", "", status)));
byId("remarks").append(...data.notes.map((note) => element("li", "", note)));
trees.forEach((tree, side) => {
  tree.view.previousElementSibling.append(data.names[side], element("span", "faint label whole", element("bdi", "", data.sides[side].path)));
  tree.view.setAttribute("aria-label", data.names[side]);
  tree.isFolded = true;
  sumUp(tree, tree.tensors);
  tree.openFirstScreen((scope) => isUrgent(scope) || !isUrgent(tree.root));
});
watchControls(applyControls, () => (left.selected ? left : right));
