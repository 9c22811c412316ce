BEGIN TRANSACTION;
CREATE TABLE holds (instance TEXT NOT NULL, digest TEXT NOT NULL);
CREATE TABLE keys (
            name TEXT PRIMARY KEY, hash BLOB NOT NULL, role TEXT NOT NULL, rate INTEGER, created INTEGER NOT NULL);
INSERT INTO "keys" VALUES('ops',X'8515BBB1CBB375A2DF6D1F74FC487CAF77C644E01276BF84256776C15B0D3F5A','admin',60,1798200000);
CREATE TABLE names (
            instance TEXT NOT NULL, name TEXT NOT NULL, settings TEXT NOT NULL, split REAL, declared TEXT,
            PRIMARY KEY (instance, name));
INSERT INTO "names" VALUES('default','team/support:v2','{"strategy": null, "kv_cache": null, "workers": 2, "pinned": true, "idle_timeout": null, "sampling": {"temperature": 0.5}}',0.25,NULL);
CREATE TABLE pulls (source TEXT PRIMARY KEY, files TEXT NOT NULL, revision TEXT);
INSERT INTO "pulls" VALUES('org/base','{"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "model.safetensors": "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}',NULL);
CREATE TABLE reservations (instance TEXT NOT NULL, key TEXT NOT NULL, resource TEXT NOT NULL, bytes INTEGER);
CREATE TABLE versions (
            instance TEXT NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL,
            spec TEXT NOT NULL, source TEXT NOT NULL, adapter TEXT, created INTEGER NOT NULL,
            PRIMARY KEY (instance, name, position), FOREIGN KEY (instance, name) REFERENCES names ON DELETE CASCADE);
INSERT INTO "versions" VALUES('default','team/support:v2',0,'{"engine": "text", "files": {"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "model.safetensors": "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}}','org/base',NULL,1798200000);
INSERT INTO "versions" VALUES('default','team/support:v2',1,'{"adapter": {"adapter_model.safetensors": "cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc"}, "engine": "text", "files": {"config.json": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "model.safetensors": "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}}','org/base','org/lora',1798200001);
COMMIT;
PRAGMA user_version = 1;
