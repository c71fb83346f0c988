// The attention viewer. Every string from the report is set as text, never as markup.

const MOST_LABELS = 26;
const THUMBNAIL = 48;

// The inverse of Packed.of in packing.py.
async function unpack({ decimals, data }) {
  const text = atob(data);
  const deflated = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) deflated[at] = text.charCodeAt(at);
  const stream = new Response(deflated).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const values = new Float32Array(bytes.length / 2);
  const unit = 10 ** decimals;
  for (let at = 0; at < values.length; at++) {
    const integer = ((bytes[values.length + at] << 24) >> 16) | bytes[at];
    values[at] = integer === -32768 ? NaN : Math.abs(integer) === 32767 ? integer * Infinity : integer / unit;
  }
  return values;
}

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function printed(value, decimals) {
  if (decimals < 0 || Math.abs(value) >= 1e7) return value.toExponential(2);
  const text = value.toFixed(decimals);
  return Number(text) === 0 ? text.replace("-", "") : text;
}

class Colours {
  // Weights between 0 and 1 always get that scale, so that heads can be compared.
  constructor(values, ramps, name, squareRoot) {
    let largest = 0;
    let negative = name === "signed";
    for (const value of values) {
      if (Number.isFinite(value)) largest = Math.max(largest, Math.abs(value));
      negative ||= value < 0;
    }
    this.high = largest > 1 || (negative && name !== "signed" && largest > 0) ? largest : 1;
    this.low = negative ? -this.high : 0;
    this.middle = negative ? 0 : this.high / (squareRoot ? 4 : 2);
    this.squareRoot = squareRoot;
    this.stops = ramps[negative ? "signed" : name];
    const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
    const levels = this.stops.map(channels);
    this.missing = channels(ramps.missing[0]);
    this.table = Array.from({ length: 257 }, (_, step) => {
      const place = (step / 256) * (levels.length - 1);
      const below = Math.min(Math.floor(place), levels.length - 2);
      return levels[below].map((level, at) => Math.round(level + (place - below) * (levels[below + 1][at] - level)));
    });
  }

  of(value) {
    if (Number.isNaN(value)) return this.missing;
    let share = Math.max(this.low, Math.min(this.high, value)) / this.high;
    if (this.squareRoot) share = Math.sign(share) * Math.sqrt(Math.abs(share));
    return this.table[Math.round(256 * (this.low ? (share + 1) / 2 : share))];
  }
}

// Cells that share a pixel show their largest value, so that a thin stripe survives in a thumbnail.
function paint(canvas, values, columns, colours, limit = Infinity) {
  const rows = values.length / columns;
  const step = Math.max(1, Math.ceil(Math.max(rows, columns) / limit));
  canvas.width = Math.ceil(columns / step);
  canvas.height = Math.ceil(rows / step);
  const pooled = new Float32Array(canvas.width * canvas.height);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const at = Math.floor(row / step) * canvas.width + Math.floor(column / step);
      const value = values[row * columns + column];
      if (!(Math.abs(value) <= Math.abs(pooled[at]))) pooled[at] = value;
    }
  }
  const image = new ImageData(canvas.width, canvas.height);
  image.data.fill(255);
  pooled.forEach((value, at) => image.data.set(colours.of(value), 4 * at));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// Tokens where they fit, and otherwise a few positions. Returns the length of the longest label.
function labelAxis(axis, tokens) {
  const step = tokens.length <= MOST_LABELS ? 1 : [5, 10, 20, 50, 100, 200, 500, 1000].find((n) => 7 * n >= tokens.length);
  const labels = [];
  for (let at = 0; at < tokens.length; at += step) {
    labels.push(element("span", {}, step === 1 ? tokens[at] : String(at)));
    labels.at(-1).style.setProperty("--at", `${(100 * (at + 0.5)) / tokens.length}%`);
  }
  axis.replaceChildren(...labels);
  const longest = Math.max(...labels.map((label) => label.textContent.length));
  axis.classList.toggle("turned", step === 1 && longest * tokens.length > 28);
  return Math.min(longest, 8);
}

class Viewer {
  constructor(root, name) {
    this.root = root;
    this.name = name;
    this.view = JSON.parse(root.querySelector("script").textContent);
    this.controls = Object.fromEntries([...root.querySelectorAll("select")].map((select) => [select.name, select]));
    this.panels = [...root.querySelectorAll(".panel")];
    [this.layers, this.heads] = this.view.prompts[0].patterns.shape;
    this.unpacked = [];
  }

  async start() {
    const [layer, head, score, reference] = this.view.opening;
    const upTo = (count) => Array.from({ length: count }, (_, at) => String(at));
    const scores = Object.keys(this.view.scores);
    this.offer("prompt", this.view.prompts.map((prompt) => prompt.label));
    this.offer("layer", upTo(this.layers), layer);
    this.offer("head", upTo(this.heads), head);
    this.offer("sort", [...scores, "layer and head"], Math.max(0, scores.indexOf(score)));
    this.offer("scale", ["square root", "linear"]);
    this.referenceName = reference;
    this.listen();
    await this.showPrompt();
    this.root.hidden = false;
    this.root.nextElementSibling.hidden = true;
  }

  offer(name, labels, chosen = 0) {
    this.controls[name].replaceChildren(...labels.map((label, at) => new Option(label, at, false, at === chosen)));
    this.controls[name].parentElement.hidden = labels.length < (name === "sort" ? 2 : 1);
  }

  listen() {
    const on = (name, action) => this.controls[name].addEventListener("change", action);
    on("prompt", () => this.showPrompt());
    on("layer", () => this.showHead());
    on("head", () => this.showHead());
    on("scale", () => this.showHeads());
    on("sort", () => {
      if (Object.hasOwn(this.prompt.references, this.scoreName)) this.referenceName = this.scoreName;
      if (this.scoreName !== undefined) this.choose(this.order()[0]);
      this.showPrompt();
    });
    on("reference", () => {
      this.referenceName = Object.keys(this.prompt.references)[this.controls.reference.value];
      this.showHead();
    });
    this.root.querySelector(".heads").addEventListener("change", (event) => {
      this.choose(Number(event.target.value));
      this.showHead();
    });
    for (const matrix of this.root.querySelectorAll(".matrix")) {
      const point = ({ clientX, clientY }) => {
        const { top, left, height, width } = matrix.getBoundingClientRect();
        this.showCell(((clientY - top) / height) * this.rows, ((clientX - left) / width) * this.columns);
      };
      matrix.addEventListener("pointermove", point);
      matrix.addEventListener("pointerdown", point);
      matrix.addEventListener("keydown", (event) => {
        const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
        if (!move) return;
        event.preventDefault();
        this.showCell(this.query + move[0], this.key + move[1]);
      });
    }
  }

  get chosen() {
    return Number(this.controls.layer.value) * this.heads + Number(this.controls.head.value);
  }

  choose(index) {
    this.controls.layer.value = Math.floor(index / this.heads);
    this.controls.head.value = index % this.heads;
  }

  get scoreName() {
    return Object.keys(this.view.scores)[this.controls.sort.value];
  }

  get scores() {
    return this.view.scores[this.scoreName]?.flat().map(Number);
  }

  order() {
    const scores = this.scores?.map((score) => (Number.isNaN(score) ? -Infinity : score));
    const indices = Array.from({ length: this.layers * this.heads }, (_, at) => at);
    return scores ? indices.sort((a, b) => scores[b] - scores[a] || a - b) : indices;
  }

  headName(index) {
    return `${Math.floor(index / this.heads)}.${index % this.heads}`;
  }

  pattern(index) {
    const size = this.rows * this.columns;
    return this.patterns.subarray(index * size, (index + 1) * size);
  }

  colours(values, name) {
    return new Colours(values, this.view.ramps, name, this.controls.scale.value === "0");
  }

  async showPrompt() {
    const index = this.controls.prompt.value;
    const prompt = this.view.prompts[index];
    this.root.ariaBusy = "true";
    this.unpacked[index] ??= Promise.all([prompt.patterns, ...Object.values(prompt.references)].map(unpack));
    const [patterns, ...references] = await this.unpacked[index];
    if (index !== this.controls.prompt.value) return;
    if (prompt !== this.prompt) this.query = undefined;
    Object.assign(this, { prompt, patterns, references, rows: prompt.tokens.length, columns: prompt.keys.length });
    const names = Object.keys(prompt.references);
    this.offer("reference", names, Math.max(0, names.indexOf(this.referenceName)));
    for (const plot of this.root.querySelectorAll(".plot")) {
      const columns = plot.querySelector(".columns");
      const longest = labelAxis(columns, prompt.keys);
      plot.style.setProperty("--margin", `${7 * labelAxis(plot.querySelector(".rows"), prompt.tokens) + 6}px`);
      plot.style.setProperty("--foot", `${columns.classList.contains("turned") ? 7 * longest + 6 : 16}px`);
      plot.querySelector(".matrix").style.aspectRatio = Math.max(0.5, Math.min(3, this.columns / this.rows));
    }
    this.root.querySelector(".tokens").replaceChildren(...prompt.keys.map((token) => element("span", {}, token)));
    this.showHeads();
    this.root.ariaBusy = "false";
  }

  showHeads() {
    const scores = this.scores;
    const labels = this.view.head_labels?.flat();
    const cards = this.order().map((index) => {
      const canvas = element("canvas");
      paint(canvas, this.pattern(index), this.columns, this.colours(this.pattern(index), "model"), THUMBNAIL);
      const note = scores ? printed(scores[index], Math.abs(scores[index]) < 100 ? 3 : 0) : (labels?.[index] ?? "");
      const radio = element("input", { type: "radio", name: this.name, value: index });
      const texts = [element("b", {}, this.headName(index)), element("span", {}, note)];
      return element("label", { title: labels?.[index] ?? "" }, canvas, ...texts, radio);
    });
    this.root.querySelector(".heads").replaceChildren(...cards);
    this.showHead();
  }

  showHead() {
    const strip = this.root.querySelector(".heads");
    const radio = strip.querySelector(`input[value="${this.chosen}"]`);
    const { offsetLeft, offsetWidth } = radio.parentElement;
    radio.checked = true;
    strip.scrollLeft = Math.max(offsetLeft + offsetWidth - strip.clientWidth, Math.min(strip.scrollLeft, offsetLeft));
    const pattern = this.pattern(this.chosen);
    const reference = this.references[this.controls.reference.selectedIndex];
    const [referenceName, stored] = Object.entries(this.prompt.references)[this.controls.reference.selectedIndex] ?? [];
    const label = this.view.head_labels?.flat()[this.chosen];
    const { decimals } = this.prompt.patterns;
    this.shown = [[`Head ${this.headName(this.chosen)}${label ? `: ${label}` : ""}`, pattern, "model", decimals]];
    if (reference) {
      const both = Math.min(decimals, stored.decimals);
      this.shown.push([`Reference: ${referenceName}`, reference, "reference", both]);
      this.shown.push(["Head minus reference", pattern.map((value, at) => value - reference[at]), "signed", both]);
    }
    this.panels.forEach((panel, at) => {
      panel.hidden = at >= this.shown.length;
      if (!panel.hidden) this.showPanel(panel, ...this.shown[at]);
    });
    this.shading = this.colours(pattern, "model");
    const last = pattern.subarray(-this.columns);
    this.showCell(this.query ?? this.rows - 1, this.query === undefined ? last.indexOf(Math.max(...last)) : this.key);
  }

  showPanel(panel, title, values, ramp) {
    const colours = this.colours(values, ramp);
    panel.querySelector(".name").textContent = title;
    paint(panel.querySelector("canvas"), values, this.columns, colours);
    panel.querySelector(".bar i").style.background = `linear-gradient(90deg, ${colours.stops.join()})`;
    const ends = [colours.low, colours.middle, colours.high];
    panel.querySelectorAll(".bar span").forEach((span, at) => (span.textContent = Number(ends[at].toPrecision(2))));
  }

  showCell(query, key) {
    this.query = query = Math.max(0, Math.min(this.rows - 1, Math.floor(query)));
    this.key = key = Math.max(0, Math.min(this.columns - 1, Math.floor(key)));
    const [width, height] = [100 / this.columns, 100 / this.rows];
    for (const cursor of this.root.querySelectorAll(".cursor")) {
      cursor.style.cssText = `left:${key * width}%;top:${query * height}%;width:${width}%;height:${height}%`;
    }
    const fact = (name, className, text) => element("span", {}, `${name} `, element("b", { className }, text));
    const names = ["weight", "reference", "difference"];
    this.root.querySelector(".readout").replaceChildren(
      fact(`query ${query}`, "query-token", `“${this.prompt.tokens[query]}”`),
      fact(`key ${key}`, "key-token", `“${this.prompt.keys[key]}”`),
      ...this.shown.map(([, values, , decimals], at) =>
        fact(names[at], names[at], printed(values[query * this.columns + key], decimals)),
      ),
    );
    this.root.querySelectorAll(".tokens span").forEach((span, at) => {
      const [red, green, blue] = this.shading.of(this.shown[0][1][query * this.columns + at]);
      span.style.background = `rgb(${red} ${green} ${blue})`;
      span.style.color = 0.3 * red + 0.59 * green + 0.11 * blue < 130 ? "white" : "";
      span.classList.toggle("key-token", at === key);
      span.classList.toggle("query-token", at === query && !this.prompt.crossed);
    });
  }
}

document.querySelectorAll(".viewer").forEach((root, at) => new Viewer(root, `heads-${at}`).start());
