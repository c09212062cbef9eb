/**
 * The mean of the listed rows, with its interval and bounds. It is here so that it follows a filter with no kernel.
 * It must agree with analysis/summary.py and analysis/comparison.py, and a test holds it to that.
 */

/**
 * @typedef {import("./rows.js").Rows} Rows
 * @typedef {import("./rows.js").Column} Column
 * @typedef {{mean: number, interval: number[], tasks: number}} Estimate
 */

const Z = 1.959963984540054;

/** A running mean for each task. */
export class Means {
  isBinary = true;
  trials = 0;

  /** @param {Rows} rows */
  constructor(rows) {
    this.tasks = rows.get("key:task").codes;
    this.totals = new Float64Array(rows.get("key:task").values.length);
    this.counts = new Uint32Array(this.totals.length);
  }

  /**
   * @param {number} row
   * @param {number} value
   */
  add(row, value) {
    if (Number.isNaN(value)) return;
    this.totals[this.tasks[row]] += value;
    this.counts[this.tasks[row]]++;
    this.trials++;
    this.isBinary &&= value === 0 || value === 1;
  }

  /** By the task's code; NaN for one with no value. */
  get all() {
    return this.totals.map((total, task) => total / this.counts[task]);
  }
}

/**
 * Each task's mean. The repeats of an episode are averaged first, and a failed episode has no score at all.
 * @param {Rows} rows
 * @param {Uint32Array} chosen
 * @param {Column} column
 */
export function taskMeans(rows, chosen, column) {
  const means = new Means(rows);
  const status = rows.get("facet:status");
  const failed = column.kind === "score" ? status.index.get("failed") : undefined;
  const counted = failed ? chosen.filter((row) => status.codes[row] !== failed) : chosen;
  if (!rows.columns.has("place:repeat")) {
    for (let at = 0; at < counted.length; at++) means.add(counted[at], column.number(counted[at]));
    return means;
  }
  const rollout = rows.get("place:rollout");
  /** @type {Map<number, {row: number, total: number, count: number}>} */
  const episodes = new Map();
  for (const row of counted.filter((row) => column.codes[row])) {
    const key = means.tasks[row] * rollout.values.length + rollout.codes[row];
    const { total, count } = episodes.get(key) ?? { total: 0, count: 0 };
    episodes.set(key, { row, total: total + column.number(row), count: count + 1 });
  }
  for (const { row, total, count } of episodes.values()) means.add(row, total / count);
  return means;
}

/**
 * The mean over tasks. Its interval is Wilson's if every value is 0 or 1, and else Student's.
 * @param {Rows} rows
 * @param {Uint32Array} chosen
 * @param {Column} column
 * @returns {Estimate}
 */
export function estimate(rows, chosen, column) {
  const means = taskMeans(rows, chosen, column);
  const { mean, error, units, tasks } = spread(rows, means.all);
  if (units < 2) return { mean, interval: [], tasks };
  const t = quantile(rows, units - 1);
  if (!means.isBinary) return { mean, interval: [mean - t * error, mean + t * error], tasks };
  const isCorrelated = means.trials > units && mean > 0 && mean < 1;
  const size = isCorrelated ? Math.min(means.trials, Math.max(units, (mean * (1 - mean)) / error ** 2)) : units;
  const z = isCorrelated ? t : Z;
  const centre = (mean + (z * z) / (2 * size)) / (1 + (z * z) / size);
  const margin = (z * Math.sqrt((mean * (1 - mean)) / size + (z * z) / (4 * size * size))) / (1 + (z * z) / size);
  return { mean, interval: [mean === 0 ? 0 : centre - margin, mean === 1 ? 1 : centre + margin], tasks };
}

/**
 * `b` minus `a`, over the tasks that both have scored.
 * @param {Rows} rows
 * @param {Uint32Array} chosen
 * @returns {Estimate}
 */
export function difference(rows, chosen) {
  const [a, b] = ["score:a", "score:b"].map((key) => taskMeans(rows, chosen, rows.get(key)).all);
  const differences = b.map((mean, task) => mean - a[task]);
  const { mean, error, units, tasks } = spread(rows, differences);
  const margin = units < 2 ? null : quantile(rows, units - 1) * error;
  return { mean, interval: margin === null ? [] : [mean - margin, mean + margin], tasks };
}

/**
 * The mean reward with each missing one at its lowest, and at its highest. Empty if none is missing.
 * @param {Rows} rows
 * @param {Uint32Array} chosen
 */
export function bounds(rows, chosen) {
  const ends = [rows.get("key:low"), rows.get("key:high")];
  const unknown = ends[0].values.length > 1 ? chosen.filter((row) => ends[0].codes[row]) : [];
  if (!unknown.length) return [];
  return ends.map((end) => {
    const means = taskMeans(rows, chosen, rows.get("score:reward"));
    for (const row of unknown) means.add(row, end.number(row));
    return spread(rows, means.all).mean;
  });
}

/**
 * The mean of the tasks' values, its standard error, and how many independent units that rests on.
 * @param {Rows} rows
 * @param {Float64Array} values
 */
function spread(rows, values) {
  const present = values.filter((value) => !Number.isNaN(value));
  const mean = present.reduce((total, value) => total + value, 0) / present.length;
  let deviations = present.map((value) => value - mean);
  const cluster = rows.columns.get("key:cluster");
  if (cluster) {
    const tasks = rows.get("key:task").codes;
    const clusterOf = new Uint32Array(values.length);
    for (let row = 0; row < tasks.length; row++) clusterOf[tasks[row]] = cluster.codes[row];
    const sums = new Float64Array(cluster.values.length).fill(Number.NaN);
    values.forEach((value, task) => {
      if (!Number.isNaN(value)) sums[clusterOf[task]] = (sums[clusterOf[task]] || 0) + value - mean;
    });
    deviations = sums.filter((sum) => !Number.isNaN(sum));
  }
  const units = deviations.length;
  const squares = deviations.reduce((total, deviation) => total + deviation ** 2, 0);
  return { mean, error: Math.sqrt((units / (units - 1)) * squares) / present.length, units, tasks: present.length };
}

/**
 * The 97.5% point of Student's t. Past the kernel's table, one term of its series is enough.
 * @param {Rows} rows
 * @param {number} freedom
 */
function quantile({ quantiles }, freedom) {
  return quantiles[freedom - 1] ?? Z + (Z ** 3 + Z) / (4 * freedom);
}
