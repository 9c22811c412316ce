BEGIN TRANSACTION;
CREATE TABLE held_out (
            instance TEXT NOT NULL, name TEXT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (instance, name, hash)
        ) WITHOUT ROWID;
INSERT INTO "held_out" VALUES('default','desk','ab');
CREATE TABLE records (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, instance TEXT NOT NULL,
            name TEXT NOT NULL, version TEXT NOT NULL, owner TEXT NOT NULL, key TEXT, user TEXT, time REAL NOT NULL,
            is_completion INTEGER NOT NULL, score REAL, correction TEXT, comment TEXT,
            metadata TEXT NOT NULL, shadow TEXT, body TEXT NOT NULL);
INSERT INTO "records" VALUES(1,'chatcmpl-1','default','desk','v','',NULL,'ann',1798718400.0,1,0.0,'{"role": "assistant", "content": "Good"}','Wrong team','{"shop": "7"}',NULL,'{"messages": [{"role": "user", "content": "Q"}], "choices": [{"message": {"role": "assistant", "content": "A"}, "finish_reason": "stop"}]}');
CREATE TABLE tags (
            key TEXT NOT NULL, value TEXT NOT NULL, number INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
            PRIMARY KEY (key, value, number)) WITHOUT ROWID;
INSERT INTO "tags" VALUES('shop','7',1);
CREATE INDEX records_by_name ON records (name);
CREATE INDEX records_by_time ON records (time);
CREATE INDEX records_by_owner ON records (owner) WHERE is_completion;
CREATE INDEX records_by_user ON records (user) WHERE user IS NOT NULL;
CREATE INDEX rated_records ON records (name) WHERE (score IS NOT NULL OR correction IS NOT NULL);
CREATE INDEX shadowed_records ON records (name) WHERE shadow IS NOT NULL;
CREATE INDEX tags_by_record ON tags (number);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('records',1);
COMMIT;
PRAGMA user_version = 1;
