// Turns counters, which only grow, into recent rates and means.

const SECONDS = 60;

export class Counters {
  #samples = [];

  /** `values` is a Map. One that shrank means that the server has started anew. */
  add(values) {
    const at = performance.now() / 1000;
    const shrank = [...(this.#samples.at(-1)?.values ?? [])].some(([name, old]) => (values.get(name) ?? 0) < old);
    this.#samples = [...this.#samples.filter((each) => !shrank && each.at > at - SECONDS), { at, values }];
  }

  #total = (name) => this.#samples.at(-1)?.values.get(name) ?? 0;
  #grown = (name, from, to = this.#samples.at(-1)) => (to?.values.get(name) ?? 0) - (from?.values.get(name) ?? 0);

  /** At each sample of the last minute, the growth per second over the `span` of seconds before it. */
  rates(name, span) {
    return this.#samples.slice(1).map((sample, index) => {
      const start = this.#samples.find((each, place) => place === index || each.at >= sample.at - span);
      return this.#grown(name, start, sample) / (sample.at - start.at);
    });
  }

  /** Over the last minute; or if nothing was counted in it, since the server started. */
  mean(sum, count) {
    const recent = this.#grown(count, this.#samples[0]);
    return recent ? this.#grown(sum, this.#samples[0]) / recent : this.#total(sum) / this.#total(count);
  }
}
