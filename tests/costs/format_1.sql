PRAGMA application_id = 1752329843;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE measurements (
        set_id INTEGER NOT NULL REFERENCES sets (id),
        signature TEXT NOT NULL,
        direction TEXT NOT NULL CHECK (direction IN ('forward', 'backward')),
        impl TEXT NOT NULL,
        op TEXT NOT NULL,
        call TEXT NOT NULL,
        category TEXT NOT NULL,
        dtype TEXT NOT NULL,
        flops REAL NOT NULL,
        bytes REAL NOT NULL,
        status TEXT NOT NULL CHECK (status IN ('measured', 'fitted', 'skipped', 'failed')),
        time_us REAL CHECK (time_us IS NULL OR (typeof(time_us) = 'real' AND time_us >= 0)),
        spread REAL,
        samples INTEGER NOT NULL,
        launch_us REAL,
        scale REAL NOT NULL,
        budget_s REAL NOT NULL,
        note TEXT NOT NULL,
        taken TEXT NOT NULL,
        PRIMARY KEY (set_id, signature, direction, impl)
    );
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[1,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[1,4096], bf16[4096,4096])','linear','bf16',33554432.0,33570816.0,'measured',3.68702400010079145431e+03,8.96832459526836558993e-03,5,NULL,1.0,6.0,'','2026-12-25T05:53:35.148029+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[1,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[1,4096], bf16[4096,4096])','linear','bf16',67108864.0,67133440.0,'measured',2.37005826999848068226e+05,2.66964154807649359235e-02,3,NULL,1.0,6.0,'','2026-12-25T05:53:36.152951+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[65536,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[65536,4096], bf16[4096,4096])','linear','bf16',2199023255552.0,1107296256.0,'fitted',2.40949089704819768668e+08,5.6612558876023089463e-03,3,NULL,1024.0,6.0,'extrapolated from F.linear(bf16[1024,1024], bf16[1024,1024])','2026-12-25T05:53:37.162747+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[65536,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[65536,4096], bf16[4096,4096])','linear','bf16',4398046511104.0,1677721600.0,'fitted',2.14076757248916840553e+09,2.1832928291616444244e-02,3,NULL,8192.0,6.0,'extrapolated from F.linear(bf16[512,512], bf16[512,512])','2026-12-25T05:53:38.284664+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[100000000,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[100000000,4096], bf16[4096,4096])','linear','bf16',3.3554432e+15,1638433554432.0,'skipped',NULL,NULL,0,NULL,1.0,6.0,'it needs 3,051.8 GiB, and 22.5 GiB are free for it','2026-12-25T05:53:38.287561+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[100000000,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[100000000,4096], bf16[4096,4096])','linear','bf16',6.7108864e+15,2457667108864.0,'skipped',NULL,NULL,0,NULL,1.0,6.0,'it needs 3,051.8 GiB, and 22.5 GiB are free for it','2026-12-25T05:53:38.289696+00:00');
CREATE TABLE sets (
        id INTEGER PRIMARY KEY,
        device TEXT NOT NULL,
        software TEXT NOT NULL,  -- JSON: the versions and settings that change a time
        tag TEXT NOT NULL DEFAULT '',
        updated TEXT NOT NULL,
        UNIQUE (device, software, tag)
    );
INSERT INTO "sets" VALUES(1,'cpu-amd-epyc-1-threads','{"isa": "AVX2", "torch": "2.13.0+cpu"}','','2026-12-25T05:53:35.074534+00:00');
COMMIT;
