PRAGMA application_id = 1752329843;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE measurements (
        set_id INTEGER NOT NULL REFERENCES sets (id),
        signature TEXT NOT NULL,
        direction TEXT NOT NULL CHECK (direction IN ('forward', 'backward', 'both')),
        impl TEXT NOT NULL,
        op TEXT NOT NULL,
        call TEXT NOT NULL,
        category TEXT NOT NULL,
        dtype TEXT NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        sizes TEXT NOT NULL,  -- integers, with a space between
        spans_nodes INTEGER NOT NULL,
        flops REAL NOT NULL,
        bytes REAL NOT NULL,
        status TEXT NOT NULL CHECK (status IN ('measured', 'fitted', 'skipped', 'failed')),
        time_us REAL CHECK (time_us IS NULL OR (typeof(time_us) = 'real' AND time_us >= 0)),
        spread REAL,
        samples INTEGER NOT NULL,
        launch_us REAL,
        peak_bytes INTEGER,
        clock_mhz INTEGER,
        flags TEXT NOT NULL,
        scale REAL NOT NULL,
        budget_s REAL NOT NULL,
        note TEXT NOT NULL,
        recipe TEXT NOT NULL,
        taken TEXT NOT NULL,
        PRIMARY KEY (set_id, signature, direction, impl)
    );
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[1,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[1,4096], bf16[4096,4096])','linear','bf16','gemm','matmul','1 1 4096 4096',0,33554432.0,33570816.0,'measured',8.64092300025731674395e+03,3.98972393176797845287e-03,5,NULL,NULL,NULL,'',1.0,6.0,'','','2026-12-25T06:06:37.684914+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[1,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[1,4096], bf16[4096,4096])','linear','bf16','gemm','matmul','1 1 4096 4096',0,67108864.0,67133440.0,'fitted',5.33802779433138668537e+05,7.42014630945919823057e-02,2,NULL,NULL,NULL,'',2.0,6.0,'extrapolated from F.linear(bf16[1,2048], bf16[4096,2048])','','2026-12-25T06:06:37.717601+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[65536,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[65536,4096], bf16[4096,4096])','linear','bf16','gemm','matmul','1 65536 4096 4096',0,2199023255552.0,1107296256.0,'fitted',6.3484284289978158474e+08,3.68846811155250572933e-02,5,NULL,NULL,NULL,'',4096.0,6.0,'extrapolated from F.linear(bf16[512,512], bf16[1024,512])','','2026-12-25T06:06:37.732966+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[65536,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[65536,4096], bf16[4096,4096])','linear','bf16','gemm','matmul','1 65536 4096 4096',0,4398046511104.0,1677721600.0,'fitted',5687504818.62037,1.34735201772311657952e-01,2,NULL,NULL,NULL,'',16384.0,6.0,'extrapolated from F.linear(bf16[256,512], bf16[512,512])','','2026-12-25T06:06:37.753073+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[100000000,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[100000000,4096], bf16[4096,4096])','linear','bf16','gemm','matmul','1 100000000 4096 4096',0,3.3554432e+15,1638433554432.0,'skipped',NULL,NULL,0,NULL,NULL,NULL,'',1.0,6.0,'it needs 3,051.8 GiB, and 22.1 GiB are free for it','','2026-12-25T06:06:37.770262+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[100000000,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[100000000,4096], bf16[4096,4096])','linear','bf16','gemm','matmul','1 100000000 4096 4096',0,6.7108864e+15,2457667108864.0,'skipped',NULL,NULL,0,NULL,NULL,NULL,'',1.0,6.0,'it needs 3,051.8 GiB, and 22.1 GiB are free for it','','2026-12-25T06:06:37.793251+00:00');
INSERT INTO "measurements" VALUES(2,'all_reduce(ranks=4, ranks_per_node=2, bytes=4096)','forward','eager','all_reduce','all_reduce(ranks=4, ranks_per_node=2, bytes=4096)','collective','uint8','collective','all_reduce','4 2 4096',1,0.0,4096.0,'measured',81.5,0.03,9,NULL,NULL,NULL,'',1.0,0.0,'','','2026-12-25T06:06:37.829004+00:00');
CREATE TABLE sets (
        id INTEGER PRIMARY KEY,
        device TEXT NOT NULL,
        software TEXT NOT NULL,  -- JSON: the versions and settings that change a time
        tag TEXT NOT NULL DEFAULT '',
        updated TEXT NOT NULL,
        revision INTEGER NOT NULL DEFAULT 0,  -- another random number whenever its rows change
        UNIQUE (device, software, tag)
    );
INSERT INTO "sets" VALUES(1,'cpu-amd-epyc','{"isa": "AVX2", "threads": "1", "torch": "2.13.0+cpu"}','','2026-12-25T06:06:37.663855+00:00',5181458479360742467);
INSERT INTO "sets" VALUES(2,'cpu-amd-epyc','{"fabric": "lab", "isa": "AVX2", "threads": "1", "torch": "2.13.0+cpu"}','nightly','2026-12-25T06:06:37.809457+00:00',2297128544000236560);
CREATE INDEX kinds ON measurements (set_id, kind, spans_nodes, status);
COMMIT;
