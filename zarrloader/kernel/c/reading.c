/* Runs jobs on a pool of threads. Each thread takes some chunks, and reads, checks, decodes and scatters them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

/* macOS has no such flag, so there every direct read counts as refused. */
#ifndef O_DIRECT
#define O_DIRECT 0
#endif

enum {
    CHECKSUM_BYTES = 4,
    /* Even a page cache that holds nearly everything misses now and then. So a run counts as having waited for the
     * disk only if more than one in this many reads did. */
    READS_PER_STRAY_WAIT = 8,
    TILES_IN_SHARE = 96,
};

typedef struct Pool Pool;

typedef struct {
    Pool *pool;
    pthread_t thread;
    uint8_t *stored;
    uint8_t *decoded;
    /* The file that was read last stays open, since a job's chunks are sorted by file. */
    const char *path;
    int fd;
    bool direct;
    int64_t reads;
    int64_t waits;
    double reading_seconds;
    double busy_seconds;
} Worker;

struct Pool {
    const Work *work;
    /* Guards all the members below. */
    pthread_mutex_t lock;
    int64_t job;
    int64_t chunk;
    int64_t chunks_left;
    bool direct_refused;
    int started;
    Worker workers[MOST_THREADS];
};

/* Chunks that are adjacent in a file, and are read with one system call. */
typedef struct {
    Job *job;
    int64_t first;
    int64_t count;
    int64_t length;
} Run;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static bool is_set(const bool *flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }
static void set(bool *flag) { __atomic_store_n(flag, true, __ATOMIC_RELAXED); }

/* Threads */

static void *serve(void *worker);

static Worker *next_worker(Pool *pool) {
    const Work *work = pool->work;
    uint8_t *scratch = work->scratch + pool->started * (work->stored_room + work->decoded_room);
    Worker *worker = &pool->workers[pool->started];
    *worker = (Worker){.pool = pool, .stored = scratch, .decoded = scratch + work->stored_room, .fd = -1};
    return worker;
}

/* It is no error if a thread cannot be started, because the caller's own thread can finish the work. */
static void add_threads(Pool *pool, int64_t more) {
    pthread_mutex_lock(&pool->lock);
    int64_t wanted = smaller(pool->work->depth, pool->started + smaller(more, pool->chunks_left));
    while (pool->started < wanted) {
        Worker *worker = next_worker(pool);
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
        pool->started++;
    }
    pthread_mutex_unlock(&pool->lock);
}

/* A disk reaches its full rate only with many reads in flight. But if the data is in the page cache, more threads
 * than cores only cost time. So each read that has to wait for the disk adds one thread. */
static void expect_waiting(Worker *worker) {
    worker->waits++;
    add_threads(worker->pool, 1);
}

/* Files */

static void close_file(Worker *worker) {
    if (worker->fd >= 0) close(worker->fd);
    worker->fd = -1;
}

static int open_file(Worker *worker, const char *path, bool direct) {
    if (direct && O_DIRECT == 0) return EINVAL;
    if (worker->fd >= 0 && worker->path == path && worker->direct == direct) return DONE;
    close_file(worker);
    worker->path = path;
    worker->direct = direct;
    do {
        worker->fd = open(path, O_RDONLY | O_CLOEXEC | (direct ? O_DIRECT : 0));
    } while (worker->fd < 0 && errno == EINTR);
    return worker->fd < 0 ? errno : DONE;
}

/* Reads as much as is in the page cache, and returns how many bytes that was. */
static int64_t read_without_waiting(Worker *worker, int64_t offset, int64_t size) {
    int64_t count = 0;
#ifdef RWF_NOWAIT
    if (!worker->direct) {
        struct iovec room = {worker->stored, size};
        count = larger(0, preadv2(worker->fd, &room, 1, offset, RWF_NOWAIT));
    }
#else
    (void)offset;
#endif
    worker->reads++;
    if (count < size) expect_waiting(worker);
    return count;
}

static int read_file(Worker *worker, const char *path, bool direct, int64_t offset, int64_t size, const uint8_t **out) {
    int64_t skipped = direct ? offset % PAGE_BYTES : 0;
    int64_t needed = skipped + size;
    int64_t asked = direct ? (needed + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES : needed;
    if (asked > worker->pool->work->stored_room) return OUT_OF_BOUNDS;
    int status = open_file(worker, path, direct);
    if (status != DONE) return status;

    offset -= skipped;
    int64_t done = read_without_waiting(worker, offset, asked);
    while (done < needed) {
        ssize_t count = pread(worker->fd, worker->stored + done, asked - done, offset + done);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return errno;
        done += count;
        bool at_the_end = count == 0 || (direct && done % PAGE_BYTES);
        if (at_the_end && done < needed) return MISMATCH;
    }
    *out = worker->stored + skipped;
    return DONE;
}

/* Points `out` at some stored bytes. They stay valid until this worker fetches again. */
static int fetch(Worker *worker, const Job *job, int64_t file, int64_t offset, int64_t size, const uint8_t **out) {
    if (!job->paths) {
        if (offset > job->buffers[file].size - size) return MISMATCH;
        *out = job->buffers[file].bytes + offset;
        return DONE;
    }
    double start = now();
    bool direct = job->direct && !is_set(&worker->pool->direct_refused);
    int status = read_file(worker, job->paths[file], direct, offset, size, out);
    if (direct && status == EINVAL) {
        set(&worker->pool->direct_refused);
        status = read_file(worker, job->paths[file], false, offset, size, out);
    }
    worker->reading_seconds += now() - start;
    return status;
}

/* Chunks */

static int64_t decoded_bytes(const Job *job) { return job->chunk_entries * job->placement.entry_bytes; }

static bool in_bounds(const Job *job, const Chunk *chunk) {
    /* Far more than any real offset, and small enough that no sum of two overflows. */
    const int64_t most = INT64_MAX / 4;
    bool in_a_file = chunk->file >= 0 && chunk->file < job->file_count;
    bool has_a_place = chunk->offset >= 0 && chunk->offset < most && chunk->length >= 0 && chunk->length < most;
    return in_a_file && has_a_place && chunk->number >= 0 && chunk->number < most / decoded_bytes(job);
}

static int decompress_and_scatter(Worker *worker, const Job *job, int64_t number, const uint8_t *bytes, int64_t size) {
    const Work *work = worker->pool->work;
    int64_t expected = decoded_bytes(job);
    /* Blosc trusts a chunk's header, and would read or write as far as the header says. */
    if (!has_sizes(bytes, size, expected)) return UNDECODABLE;
    if (expected + SLACK_BYTES > work->decoded_room) return OUT_OF_BOUNDS;
    if (is_shuffled_lz4(bytes)) return scatter_lz4(&job->placement, bytes, number * expected, worker->decoded);

    bool outgrows_cache = job->chunk_entries == 1 && expected > READ_BYTES;
    uint8_t *batch = outgrows_cache ? only_destination(&job->placement, number) : NULL;
    if (work->decompress(bytes, batch ? batch : worker->decoded, expected, 1) != expected) return UNDECODABLE;
    if (batch) return DONE;
    return scatter(&job->placement, worker->decoded, number * expected, expected) ? DONE : OUT_OF_BOUNDS;
}

static int place_chunk(Worker *worker, const Job *job, const Chunk *chunk, const uint8_t *bytes) {
    int64_t size = chunk->length;
    if (job->placement.boxes && !has_a_box(&job->placement, chunk->number)) return DONE;
    if (job->checksummed) {
        size -= CHECKSUM_BYTES;
        if (size < 0 || uint32_at(bytes + size) != chunk->checksum) return MISMATCH;
        if (extend_checksum(0, bytes, size) != chunk->checksum) return MISMATCH;
    }
    if (job->compressed) return decompress_and_scatter(worker, job, chunk->number, bytes, size);
    if (size != decoded_bytes(job)) return UNDECODABLE;
    return scatter(&job->placement, bytes, chunk->number * size, size) ? DONE : OUT_OF_BOUNDS;
}

/* Places a large uncompressed chunk a part at a time, so that each part stays in the processor's cache. The checksum
 * is known only at the end, so the target may hold bad bytes if the status is not DONE. */
static int place_in_parts(Worker *worker, const Job *job, const Chunk *chunk) {
    int64_t size = decoded_bytes(job);
    if (chunk->length != size + CHECKSUM_BYTES) return UNDECODABLE;
    int64_t parts = (size + READ_BYTES - 1) / READ_BYTES;
    int64_t part_bytes = (size / parts + PAGE_BYTES) / PAGE_BYTES * PAGE_BYTES;
    uint32_t checksum = 0;
    for (int64_t done = 0; done < size; done += part_bytes) {
        int64_t part = smaller(part_bytes, size - done);
        bool last = done + part == size;
        const uint8_t *bytes;
        int status = fetch(worker, job, chunk->file, chunk->offset + done, last ? part + CHECKSUM_BYTES : part, &bytes);
        if (status != DONE) return status;
        checksum = extend_checksum(checksum, bytes, part);
        if (last && (checksum != chunk->checksum || uint32_at(bytes + part) != checksum)) return MISMATCH;
        if (!scatter(&job->placement, bytes, chunk->number * size + done, part)) return OUT_OF_BOUNDS;
    }
    return DONE;
}

static void place_run(Worker *worker, Run run) {
    const Job *job = run.job;
    const Chunk *chunks = job->chunks + run.first;
    int32_t *statuses = job->statuses + run.first;
    if (!in_bounds(job, chunks)) {
        statuses[0] = OUT_OF_BOUNDS;
        return;
    }
    if (run.length > READ_BYTES && job->checksummed && !job->compressed) {
        statuses[0] = place_in_parts(worker, job, chunks);
        return;
    }
    const uint8_t *bytes = NULL;
    int status = fetch(worker, job, chunks->file, chunks->offset, run.length, &bytes);
    for (int64_t i = 0; i < run.count; i++) {
        if (status != DONE) statuses[i] = status;
        else statuses[i] = place_chunk(worker, job, chunks + i, bytes + (chunks[i].offset - chunks->offset));
    }
}

/* Dividing the chunks among the threads */

static Run run_from(Job *job, int64_t first, int64_t end) {
    const Chunk *head = job->chunks + first;
    Run run = {job, first, 1, head->length};
    if (!in_bounds(job, head)) return run;
    for (; first + run.count < end; run.count++) {
        const Chunk *next = head + run.count;
        bool adjacent = in_bounds(job, next) && next->file == head->file && next->offset == head->offset + run.length;
        if (!adjacent || run.length + next->length > READ_BYTES) break;
        run.length += next->length;
    }
    return run;
}

/* Some chunks of one job, which one thread has taken. */
typedef struct {
    Job *job;
    int64_t first;
    int64_t end;
} Share;

/* With boxes, a thread takes many tiles at once. Threads that filled neighbouring parts of a box would keep taking
 * the processor's cache lines from each other. */
static int64_t end_of_share(Job *job, int64_t first) {
    const int64_t last = job->placement.boxes ? smaller(first + TILES_IN_SHARE, job->chunk_count) - 1 : first;
    return last + run_from(job, last, job->chunk_count).count;
}

/* Takes the next chunks that no thread has yet. The result's `job` is NULL if none are left. */
static Share claim(Pool *pool) {
    const Work *work = pool->work;
    Share share = {0};
    pthread_mutex_lock(&pool->lock);
    if (__atomic_load_n(work->stop, __ATOMIC_RELAXED)) pool->chunks_left = 0;
    if (pool->chunks_left) {
        for (; pool->chunk == work->jobs[pool->job].chunk_count; pool->chunk = 0) pool->job++;
        share = (Share){work->jobs + pool->job, pool->chunk, end_of_share(work->jobs + pool->job, pool->chunk)};
        pool->chunk = share.end;
        pool->chunks_left -= share.end - share.first;
    }
    pthread_mutex_unlock(&pool->lock);
    return share;
}

static void *serve(void *argument) {
    Worker *worker = argument;
    double start = now();
    for (Share share = claim(worker->pool); share.job; share = claim(worker->pool)) {
        while (share.first < share.end) {
            const Run run = run_from(share.job, share.first, share.end);
            place_run(worker, run);
            share.first += run.count;
        }
    }
    finish_stores();
    close_file(worker);
    worker->busy_seconds = now() - start;
    return NULL;
}

Outcome run_work(const Work *work) {
    Pool pool = {.work = work};
    pthread_mutex_init(&pool.lock, NULL);
    for (Job *job = work->jobs; job < work->jobs + work->job_count; job++) {
        prepare_placement(&job->placement);
        for (int64_t i = 0; i < job->chunk_count; i++) job->statuses[i] = NOT_RUN;
        pool.chunks_left += job->chunk_count;
    }
    Worker *caller = next_worker(&pool);
    pool.started = 1;
    if (pool.chunks_left > 1) add_threads(&pool, work->threads - 1);
    serve(caller);

    /* No chunks are left by now, so no more threads will be started. */
    Outcome outcome = {0};
    int64_t reads = 0, waits = 0;
    for (Worker *worker = pool.workers; worker < pool.workers + pool.started; worker++) {
        if (worker != caller) pthread_join(worker->thread, NULL);
        reads += worker->reads;
        waits += worker->waits;
        outcome.reading_seconds += worker->reading_seconds;
        outcome.decoding_seconds += worker->busy_seconds - worker->reading_seconds;
    }
    outcome.waited_for_disk = waits * READS_PER_STRAY_WAIT > reads;
    outcome.direct_refused = pool.direct_refused;
    pthread_mutex_destroy(&pool.lock);
    return outcome;
}
