// IndexedDB, as promises. Each database has one table, whose records have an `id`.

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export class Table {
  #databaseName;
  #name;
  #database = null;

  constructor(databaseName, name) {
    this.#databaseName = databaseName;
    this.#name = name;
  }

  /** Returns every record. If it throws, storage is blocked, and writes do nothing. */
  async open() {
    const opening = indexedDB.open(this.#databaseName);
    opening.onupgradeneeded = () => opening.result.createObjectStore(this.#name, { keyPath: "id" });
    this.#database = await outcome(opening);
    return outcome(this.#database.transaction(this.#name).objectStore(this.#name).getAll());
  }

  put(record) {
    return this.#writeNow((store) => store.put(record));
  }

  delete(id) {
    return this.#writeNow((store) => store.delete(id));
  }

  clear() {
    return this.#writeNow((store) => store.clear());
  }

  /** Replaces a record with `changed(record)`, if that gives one. No other tab can come between. */
  update(id, changed) {
    return this.#write((store) => {
      store.get(id).onsuccess = ({ target }) => {
        const record = changed(target.result);
        if (record) store.put(record);
        store.transaction.commit();
      };
    });
  }

  /** Resolves once the writes so far have ended. */
  flush() {
    return this.#write((store) => store.count());
  }

  /** Commits without waiting for the page, which may be closing. */
  #writeNow(action) {
    return this.#write((store) => [action(store), store.transaction.commit()]);
  }

  async #write(action) {
    if (!this.#database) return;
    const transaction = this.#database.transaction(this.#name, "readwrite");
    action(transaction.objectStore(this.#name));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  }
}
