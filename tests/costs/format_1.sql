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
        shape TEXT NOT NULL,  -- JSON: kind, name and sizes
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
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[1,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[1,4096], bf16[4096,4096])','linear','bf16','["gemm", "matmul", [1, 1, 4096, 4096]]',33554432.0,33570816.0,'measured',8.64092300025731674395e+03,3.98972393176797845287e-03,5,NULL,NULL,NULL,'',1.0,6.0,'','','2026-12-25T05:58:43.967378+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[1,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[1,4096], bf16[4096,4096])','linear','bf16','["gemm", "matmul", [1, 1, 4096, 4096]]',67108864.0,67133440.0,'fitted',5.33802779433138668537e+05,7.42014630945919823057e-02,2,NULL,NULL,NULL,'',2.0,6.0,'extrapolated from F.linear(bf16[1,2048], bf16[4096,2048])','','2026-12-25T05:58:45.018389+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[65536,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[65536,4096], bf16[4096,4096])','linear','bf16','["gemm", "matmul", [1, 65536, 4096, 4096]]',2199023255552.0,1107296256.0,'fitted',6.3484284289978158474e+08,3.68846811155250572933e-02,5,NULL,NULL,NULL,'',4096.0,6.0,'extrapolated from F.linear(bf16[512,512], bf16[1024,512])','','2026-12-25T05:58:46.173801+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[65536,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[65536,4096], bf16[4096,4096])','linear','bf16','["gemm", "matmul", [1, 65536, 4096, 4096]]',4398046511104.0,1677721600.0,'fitted',5687504818.62037,1.34735201772311657952e-01,2,NULL,NULL,NULL,'',16384.0,6.0,'extrapolated from F.linear(bf16[256,512], bf16[512,512])','','2026-12-25T05:58:47.317712+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[100000000,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','forward','eager','F.linear','F.linear(bf16[100000000,4096], bf16[4096,4096])','linear','bf16','["gemm", "matmul", [1, 100000000, 4096, 4096]]',3.3554432e+15,1638433554432.0,'skipped',NULL,NULL,0,NULL,NULL,NULL,'',1.0,6.0,'it needs 3,051.8 GiB, and 22.1 GiB are free for it','','2026-12-25T05:58:47.346161+00:00');
INSERT INTO "measurements" VALUES(1,'["F.linear",[{"shape":[100000000,4096],"dtype":"bf16","grad":true},{"shape":[4096,4096],"dtype":"bf16","grad":true}],{}]','backward','eager','F.linear','F.linear(bf16[100000000,4096], bf16[4096,4096])','linear','bf16','["gemm", "matmul", [1, 100000000, 4096, 4096]]',6.7108864e+15,2457667108864.0,'skipped',NULL,NULL,0,NULL,NULL,NULL,'',1.0,6.0,'it needs 3,051.8 GiB, and 22.1 GiB are free for it','','2026-12-25T05:58:47.370168+00:00');
CREATE TABLE sets (
        id INTEGER PRIMARY KEY,
        device TEXT NOT NULL,
        software TEXT NOT NULL,  -- JSON: the versions and settings that change a time
        tag TEXT NOT NULL DEFAULT '',
        updated TEXT NOT NULL,
        UNIQUE (device, software, tag)
    );
INSERT INTO "sets" VALUES(1,'cpu-amd-epyc','{"isa": "AVX2", "threads": "1", "torch": "2.13.0+cpu"}','','2026-12-25T05:58:43.728434+00:00');
COMMIT;
