// A tree of scopes. Only the rows in view exist, so its cost does not grow with the checkpoint.

const ROW = 24;

const lineage = (scope) => (scope.parent ? [...lineage(scope.parent), scope] : []);
const fullName = (scope) => lineage(scope).map((each) => each.name).join(" / ");
const tensorsIn = (scope) => [...(scope.tensor ? [scope.tensor] : []), ...scope.children.flatMap(tensorsIn)];

// A scope arrives as its name, its tensor's number or -1, its children, and the folds among those.
function buildScope(tensors, [name, index, children = [], folds = []], parent) {
  const tensor = tensors[index];
  const scope = { name, parent, tensor, depth: parent ? parent.depth + 1 : -1, open: !parent };
  scope.children = children.map((child) => buildScope(tensors, child, scope));
  for (const [title, places] of folds) {
    const fold = { title, members: places.map((at) => scope.children[at]) };
    for (const member of fold.members) member.fold = fold;
  }
  const sum = (field, own) => scope.children.reduce((total, child) => total + child[field], own ?? 0);
  if (tensor) tensor.scope = scope;
  return Object.assign(scope, { count: sum("count", tensor && 1), size: sum("size", tensor?.size), bytes: sum("bytes", tensor?.bytes) });
}

class Tree {
  // `cells(scope, members)` gives what follows a row's name, where `members` are folded into it.
  constructor(view, { tensors, tree }, { cells, onSelect }) {
    Object.assign(this, { view, tensors, cells, onSelect, root: buildScope(tensors, tree, null), rows: [] });
    // `order` sorts siblings, or all tensors if `isFlat`. `linked` are the scopes to highlight.
    Object.assign(this, { order: null, isFlat: false, isFolded: false, selected: null, linked: new Set() });
    // While a filter is on: the scopes that lead to a hit, which start open, and those since closed.
    Object.assign(this, { found: tensors, hits: null, closed: new Set(), members: new Map() });
    Object.assign(view, { tabIndex: 0, onscroll: () => this.draw(), onkeydown: (event) => this.onKey(event) });
    view.setAttribute("role", "tree");
    this.list = view.appendChild(element("div", "rows"));
    new ResizeObserver(() => this.draw()).observe(view);
  }

  isOpen = (scope) => !this.isFlat && (this.hits ? !this.closed.has(scope) : scope.open);

  setOpen = (scope, open) => {
    if (!this.hits) scope.open = open;
    else if (open) this.closed.delete(scope);
    else this.closed.add(scope);
  };

  // Open scopes breadth first while the rows fit on a screen.
  openFirstScreen(isWanted = () => true) {
    const queue = this.shown(this.root);
    for (const scope of queue) {
      const children = this.shown(scope);
      if (!isWanted(scope) || queue.length + children.length > 32) continue;
      scope.open = true;
      queue.push(...children);
    }
  }

  filter(test) {
    this.found = test ? this.tensors.filter(test) : this.tensors;
    this.hits = test && new Set(this.found.flatMap((tensor) => lineage(tensor.scope)));
    this.closed = new Set();
    this.view.scrollTop = 0;
    this.update();
  }

  // The children that get a row. One member stands for a fold: the last revealed, or else the first.
  shown(scope) {
    const children = scope.children.filter((child) => !this.hits || this.hits.has(child));
    if (this.order) children.sort(this.order);
    const groups = new Map();
    for (const child of children) {
      const group = (this.isFolded && child.fold) || child;
      (groups.get(group) ?? groups.set(group, []).get(group)).push(child);
    }
    return [...groups].map(([group, members]) => {
      const child = members.includes(group.revealed) ? group.revealed : members[0];
      this.members.set(child, members);
      return child;
    });
  }

  update() {
    const below = (scope) => this.shown(scope).flatMap((child) => [child, ...(this.isOpen(child) ? below(child) : [])]);
    this.rows = this.isFlat ? this.found.map((tensor) => tensor.scope).sort(this.order) : below(this.root);
    this.list.style.height = `${this.rows.length * ROW}px`;
    this.draw();
  }

  draw() {
    const first = Math.max(0, Math.floor(this.view.scrollTop / ROW) - 5);
    const scopes = this.rows.slice(first, first + Math.ceil(this.view.clientHeight / ROW) + 10);
    this.view.removeAttribute("aria-activedescendant");
    this.list.replaceChildren(...scopes.map((scope, at) => this.row(scope, first + at)));
  }

  row(scope, position) {
    const { tensor } = scope;
    const [depth, members] = this.isFlat ? [0, [scope]] : [scope.depth, this.members.get(scope)];
    const canOpen = !this.isFlat && scope.children.length > 0;
    const isWholeFold = members.length === scope.fold?.members.length && scope.fold.title.length < 32;
    const name = this.isFlat ? pathOf(tensor) : isWholeFold ? scope.fold.title : scope.name;
    const label = element("span", this.isFlat ? "label whole" : "label", element("bdi", "", name.trim() ? name : `"${name}"`));
    if (members.length > 1) label.append(faint(isWholeFold ? `×${members.length}, block ${scope.name} shown` : `and ${members.length - 1} alike`));
    if (tensor?.tiedTo && !this.isFlat) label.append(faint(`= ${tensor.tiedTo.slice(0, 3).join(" = ")}`));
    if (tensor?.name && !this.isFlat) label.append(faint(tensor.name));
    const arrow = element("span", "arrow", canOpen ? (this.isOpen(scope) ? "▾" : "▸") : "");
    const row = element("div", this.linked.has(scope) ? "row linked" : "row", arrow, label, ...this.cells(scope, members));
    row.setAttribute("role", "treeitem");
    row.setAttribute("aria-level", depth + 1);
    row.setAttribute("aria-selected", scope === this.selected);
    if (canOpen) row.setAttribute("aria-expanded", this.isOpen(scope));
    if (scope === this.selected) this.view.setAttribute("aria-activedescendant", (row.id = `${this.view.id}-${position}`));
    row.title = tensor ? tensor.key : fullName(scope);
    row.style.top = `${position * ROW}px`;
    row.style.paddingLeft = `min(${4 + 12 * depth}px, 25%)`;
    row.onclick = () => {
      this.setOpen(scope, !this.isOpen(scope));
      this.choose(scope);
    };
    return row;
  }

  // Open what a scope lies in, and scroll to it.
  reveal(scope) {
    for (const each of lineage(scope)) {
      if (each !== scope) this.setOpen(each, true);
      if (each.fold) each.fold.revealed = each;
    }
    this.update();
    const { view } = this;
    const top = this.rows.indexOf(scope) * ROW;
    if (top >= 0 && (top < view.scrollTop || top + ROW > view.scrollTop + view.clientHeight)) {
      view.scrollTop = top - view.clientHeight / 2;
      this.draw();
    }
  }

  // Select a row as a user does. On a narrow screen the details must not cover it.
  choose(scope) {
    this.onSelect(scope);
    this.list.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest" });
  }

  onKey(event) {
    const next = steer(event, { ...this, current: this.selected });
    if (next) this.choose(next);
  }

  // The first hit in the rows' order or, with `step`, the one that far from the selection.
  hit(step = 0) {
    const found = new Set(this.found);
    const below = (scope) => this.shown(scope).flatMap((child) => this.members.get(child)).flatMap((child) => [child, ...below(child)]);
    const scopes = (this.isFlat ? this.rows : below(this.root)).filter((scope) => found.has(scope.tensor));
    const at = step ? scopes.indexOf(this.selected) : -1;
    return scopes.at(at < 0 ? 0 : (at + step) % scopes.length);
  }

  tally(noun) {
    return (this.hits ? `${grouped(this.found.length)} of ` : "") + counted(this.tensors.length, noun);
  }
}
