// A squarified treemap of bytes, on a canvas. A scope too small to open is drawn as one tile.

const HEADING = 17;
let zoomed = null;
let tiles = [];

// Lay strips along the shorter side, each growing while that makes its tiles more square.
function squarify(items, { x, y, w, h }, place) {
  let left = items.reduce((sum, item) => sum + item.bytes, 0);
  for (let first = 0; first < items.length && w > 0 && h > 0; ) {
    const side = Math.min(w, h);
    const scale = (w * h) / left;
    let [end, sum, best] = [first, 0, Infinity];
    for (; end < items.length; end++) {
      const square = (((sum + items[end].bytes) * scale) / side) ** 2;
      const worst = Math.max((items[first].bytes * scale) / square, square / (items[end].bytes * scale));
      if (worst > best) break;
      best = worst;
      sum += items[end].bytes;
    }
    const thickness = (sum * scale) / side;
    for (let offset = 0; first < end; first++) {
      const length = (side * items[first].bytes) / sum;
      place(items[first], w >= h
        ? { x, y: y + offset, w: thickness, h: length }
        : { x: x + offset, y, w: length, h: thickness });
      offset += length;
    }
    if (w >= h) [x, w] = [x + thickness, w - thickness];
    else [y, h] = [y + thickness, h - thickness];
    left -= sum;
  }
}

function drawTreemap() {
  const canvas = document.querySelector("canvas");
  const [w, h] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [w * devicePixelRatio, h * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  const style = getComputedStyle(canvas);
  const names = [...Object.keys(data.roles), "bad", "text", "line"];
  const colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));

  // Write the first of the texts that fits.
  function write(texts, box, line, colour) {
    if (box.w < 24 || box.h < 16 + 13 * line) return;
    pen.fillStyle = colour;
    const text = texts.find((each) => pen.measureText(each).width < box.w - 7);
    if (text) pen.fillText(text, box.x + 4, box.y + 12 + 13 * line);
  }

  const shortened = (name, box) => `…${name.slice(-Math.max(3, Math.floor(box.w / 7) - 2))}`;

  function fill(box, colour, alpha) {
    const gap = Math.min(box.w, box.h) > 3 ? 1 : 0;
    [pen.fillStyle, pen.globalAlpha] = [colour, alpha];
    pen.fillRect(box.x, box.y, box.w - gap, box.h - gap);
    pen.globalAlpha = 1;
  }

  function leaf(scope, box, own) {
    const role = own ? scope.tensor.role
      : Object.keys(scope.roles).reduce((a, b) => (scope.roles[b] > scope.roles[a] ? b : a));
    const flagged = own ? scope.tensor.flags.length : scope.flagged;
    fill(box, colours[flagged ? "bad" : role], tree.hits && !tree.hits.has(scope) ? 0.2 : 1);
    const longer = scope.parent === zoomed ? [] : [`${scope.parent?.name}/${scope.name}`];
    write([...longer, scope.name, shortened(scope.name, box)], box, 0, "#fff");
    write([byteSize(own ? scope.tensor.bytes : scope.bytes)], box, 1, "#ffffffcc");
  }

  function inside(scope, box) {
    const items = scope.children.map((child) => ({ scope: child, bytes: child.bytes }));
    if (scope.tensor) items.push({ scope, bytes: scope.tensor.bytes, own: true });
    squarify(items.filter((item) => item.bytes).sort((a, b) => b.bytes - a.bytes), box, tile);
  }

  function tile({ scope, own }, box) {
    tiles.push({ scope, ...box });
    if (own || !scope.children.length || box.w < 14 || box.h < 14) return leaf(scope, box, own);
    const roomy = box.w > 70 && box.h > 60 && !scope.tensor;
    const [edge, top] = roomy ? [2, HEADING] : [0, 0];
    if (roomy) {
      fill(box, colours.line, 0.55);
      const texts = [`${scope.name}  ${byteSize(scope.bytes)}`, scope.name, shortened(scope.name, box)];
      write(texts, box, 0, colours.text);
    }
    inside(scope, { x: box.x + edge, y: box.y + top, w: box.w - 2 * edge - 1, h: box.h - top - edge - 1 });
  }

  tiles = [];
  inside(zoomed, { x: 0, y: 0, w, h });
  const chosen = tiles.find((each) => each.scope === tree.selected);
  if (chosen) {
    [pen.strokeStyle, pen.lineWidth] = [colours.text, 2];
    pen.strokeRect(chosen.x + 1, chosen.y + 1, chosen.w - 3, chosen.h - 3);
  }
  if (!byId("treemap").hidden) drawTrail();
}

function drawTrail() {
  const steps = [root, ...lineage(zoomed)].flatMap((scope) => ["›", button(scope === root ? "all" : scope.name, () => {
    document.querySelector("canvas").focus();
    zoom(scope);
  })]);
  byId("trail").replaceChildren(...(zoomed === root ? ["double-click or Enter to zoom"] : steps.slice(1)));
}

function zoom(scope) {
  zoomed = scope;
  drawTreemap();
}

function scopeAt({ offsetX, offsetY }) {
  const over = (t) => offsetX >= t.x && offsetX < t.x + t.w && offsetY >= t.y && offsetY < t.y + t.h;
  return tiles.findLast(over)?.scope;
}

// The arrows go through the tiles of the zoomed scope, largest first.
function onTreemapKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const scopes = zoomed.children.filter((scope) => scope.bytes).sort((a, b) => b.bytes - a.bytes);
  const current = lineage(tree.selected ?? root).find((scope) => scope.parent === zoomed);
  const at = scopes.indexOf(current);
  const to = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: Infinity }[event.key];
  if (to !== undefined) select(scopes[Math.max(0, Math.min(to, scopes.length - 1))] ?? zoomed);
  else if (event.key === "Enter" && current?.children.length) zoom(current);
  else if (event.key === "Escape" && zoomed.parent) {
    select(zoomed);
    zoom(zoomed.parent);
  } else return;
  event.preventDefault();
}

function watchTreemap() {
  zoomed = root;
  const canvas = document.querySelector("canvas");
  canvas.onkeydown = onTreemapKey;
  canvas.onclick = (event) => select(scopeAt(event) ?? zoomed);
  canvas.ondblclick = (event) => {
    const next = lineage(scopeAt(event) ?? root)[zoomed.depth + 1];
    if (next?.children.length) zoom(next);
  };
  canvas.onmousemove = (event) => {
    const scope = scopeAt(event);
    canvas.title = scope ? `${fullName(scope)}\n${byteSize(scope.bytes)}` : "";
  };
  new ResizeObserver(drawTreemap).observe(byId("treemap"));
  matchMedia("(prefers-color-scheme: dark)").onchange = drawTreemap;
}
