// What has happened in one job. Each update fetches only what is new.

import { get, send } from "../lib/api.js";

export const PICTURES = 48; // the latest of a job's samples, which are the ones shown

export class History {
  steps = [];
  notes = [];
  pictures = new Map(); // by name, the address of a blob: an `img` could not send the key
  #after = 0;

  constructor(id) {
    this.id = id;
  }

  async update({ samples }) {
    const path = `/admin/jobs/${this.id}`;
    for (const { id, created, message, metrics } of (await get(`${path}?after=${this.#after}`)).events) {
      this.#after = id;
      // A job that resumes from a checkpoint takes some steps again.
      while (metrics?.step <= this.steps.at(-1)?.step) this.steps.pop();
      if (metrics) this.steps.push(metrics);
      else this.notes.push({ created, message });
    }
    const fetchPicture = async ({ name }) => {
      const answer = await send("GET", `${path}/samples/${encodeURIComponent(name)}`);
      this.pictures.set(name, URL.createObjectURL(await answer.blob()));
    };
    await Promise.all(samples.slice(-PICTURES).filter(({ name }) => !this.pictures.has(name)).map(fetchPicture));
  }

  close() {
    for (const address of this.pictures.values()) URL.revokeObjectURL(address);
  }
}
