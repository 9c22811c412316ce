BEGIN TRANSACTION;
CREATE TABLE batch_rows (batch TEXT NOT NULL, line INTEGER NOT NULL, ok INTEGER NOT NULL, row TEXT NOT NULL, PRIMARY KEY (batch, line));
INSERT INTO "batch_rows" VALUES('batch_1',1,1,'{"id": "batch_req_1_1", "custom_id": "a", "error": null, "response": {"status_code": 200, "request_id": "batch_req_1_1", "body": {}}}');
CREATE TABLE batches (id TEXT PRIMARY KEY, instance TEXT NOT NULL, record TEXT NOT NULL, owner TEXT NOT NULL DEFAULT '');
INSERT INTO "batches" VALUES('batch_1','default','{"id": "batch_1", "object": "batch", "input_file_id": "file-1", "endpoint": "/v1/embeddings", "completion_window": "24h", "metadata": null, "status": "in_progress", "created_at": 1798200000, "output_file_id": null, "error_file_id": null, "request_counts": {"total": 2, "completed": 0, "failed": 0}}','');
CREATE TABLE downloads (path TEXT PRIMARY KEY, digest TEXT);
CREATE TABLE history (
            instance TEXT NOT NULL, name TEXT NOT NULL, time INTEGER NOT NULL, version TEXT NOT NULL, split REAL,
            source TEXT NOT NULL, adapter TEXT, key TEXT, reason TEXT);
INSERT INTO "history" VALUES('default','team/support:v2',1798200000,'99391a5bf322',NULL,'org/base',NULL,NULL,NULL);
INSERT INTO "history" VALUES('default','team/support:v2',1798200001,'036410dbf815',0.25,'org/base','org/lora',NULL,NULL);
CREATE TABLE holds (holder TEXT NOT NULL, digest TEXT NOT NULL);
CREATE TABLE job_events (
            id INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
            created INTEGER NOT NULL, message TEXT NOT NULL, step INTEGER, data TEXT);
INSERT INTO "job_events" VALUES(1,'ftjob-1',1798207041,'Step',1,'{"step": 1, "loss": 0.5}');
CREATE TABLE jobs (
            id TEXT PRIMARY KEY, instance TEXT NOT NULL, status TEXT NOT NULL,
            base TEXT NOT NULL, record TEXT NOT NULL);
INSERT INTO "jobs" VALUES('ftjob-1','default','succeeded','{"engine": "text", "files": {"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"}}','{"id": "ftjob-1", "name": "support", "source": "org/base", "options": {"epochs": 2}, "created": 1798200000, "labels": {}, "status": "succeeded", "phase": null, "summary": null, "progress": null, "gate": null, "served_as": "support", "promoted": true, "error": null, "finished": null}');
CREATE TABLE traits (instance TEXT PRIMARY KEY, traits TEXT NOT NULL);
CREATE TABLE kept_examples (
            instance TEXT NOT NULL, name TEXT NOT NULL, examples TEXT NOT NULL, PRIMARY KEY (instance, name));
INSERT INTO "kept_examples" VALUES('default','team/support:v2','[{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]');
CREATE TABLE keys (
            name TEXT PRIMARY KEY, hash BLOB NOT NULL, role TEXT NOT NULL, rate INTEGER, created INTEGER NOT NULL, models TEXT, tokens_per_day INTEGER, expires INTEGER);
INSERT INTO "keys" VALUES('ops',X'8515BBB1CBB375A2DF6D1F74FC487CAF77C644E01276BF84256776C15B0D3F5A','admin',60,1798200000,NULL,NULL,NULL);
CREATE TABLE modules (name TEXT NOT NULL, version TEXT NOT NULL, summary TEXT NOT NULL, files TEXT NOT NULL, created INTEGER NOT NULL, PRIMARY KEY (name, version));
INSERT INTO "modules" VALUES('shout','1.2.0','Upper case.','{"shout/module.py": "abababababababababababababababababababababababababababababababab"}',1798200000);
CREATE TABLE names (
            instance TEXT NOT NULL, name TEXT NOT NULL, settings TEXT NOT NULL, split REAL, declared TEXT, made_for TEXT NOT NULL DEFAULT '[]', shadow REAL, auto INTEGER NOT NULL DEFAULT 0,
            PRIMARY KEY (instance, name));
INSERT INTO "names" VALUES('default','team/support:v2','{"strategy": null, "kv_cache": null, "workers": 2, "pinned": true, "idle_timeout": null, "sampling": {"temperature": 0.5}}',0.25,'{"earlier": ["99391a5bf322", "036410dbf815"], "settings": {}}','[]',NULL,1);
CREATE TABLE pulls (source TEXT PRIMARY KEY, files TEXT NOT NULL, commit_hash TEXT);
INSERT INTO "pulls" VALUES('org/base','{"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "model.safetensors": "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}',NULL);
CREATE TABLE response_bytes (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE TABLE responses (id TEXT PRIMARY KEY, owner TEXT NOT NULL, created INTEGER NOT NULL, bytes INTEGER NOT NULL, response TEXT NOT NULL, input TEXT NOT NULL, previous TEXT, hidden INTEGER NOT NULL DEFAULT 0);
CREATE TABLE uploads (
            id TEXT PRIMARY KEY, filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER, created INTEGER, expires INTEGER);
CREATE TABLE usage (
            day TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL, requests INTEGER NOT NULL,
            prompt_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, errors INTEGER NOT NULL,
            PRIMARY KEY (day, key, model)) WITHOUT ROWID;
INSERT INTO "usage" VALUES('2026-12-31','ops','team/support:v2',2,30,40,1);
CREATE TABLE versions (
            instance TEXT NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL,
            spec TEXT NOT NULL, source TEXT NOT NULL, adapter TEXT, created INTEGER NOT NULL, undone INTEGER NOT NULL DEFAULT 0, chosen_strategy TEXT,
            PRIMARY KEY (instance, name, position), FOREIGN KEY (instance, name) REFERENCES names ON DELETE CASCADE);
INSERT INTO "versions" VALUES('default','team/support:v2',0,'{"engine": "text", "files": {"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "model.safetensors": "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}}','org/base',NULL,1798200000,0,NULL);
INSERT INTO "versions" VALUES('default','team/support:v2',1,'{"adapter": {"adapter_model.safetensors": "cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc"}, "engine": "text", "files": {"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "model.safetensors": "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}}','org/base','org/lora',1798200001,0,NULL);
CREATE INDEX job_events_by_job ON job_events (job, id);
CREATE INDEX responses_by_owner ON responses (owner) WHERE NOT hidden;
CREATE INDEX responses_by_age ON responses (created) WHERE NOT hidden;
CREATE INDEX responses_by_previous ON responses (previous);
CREATE INDEX history_by_name ON history (instance, name);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('job_events',1);
COMMIT;
PRAGMA user_version = 6;
