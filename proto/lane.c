#include "proto/lane.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

/* A wake costs its waker about a third of the time that a woken thread takes to start. */
#define WAKE_FAN_OUT 4

static bool futex_wake(_Atomic uint32_t *word)
{
    return syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0) > 0;
}

/* The daemon sets `asleep` and then reads the lane's maps, so either it sees this call or this
 * thread sees it asleep. */
static bool wake_daemon(struct lane *lane, int bell)
{
    const bool was_asleep = atomic_load(&lane->asleep) && atomic_exchange(&lane->asleep, 0);
    if (was_asleep)
        bell_ring(bell);
    return was_asleep;
}

bool lane_submit(struct lane *lane, size_t index, enum slot_state state, int bell)
{
    atomic_store_explicit(&lane->slots[index].state, state, memory_order_relaxed);
    atomic_fetch_xor(&lane->doorbell, slot_bit(index));
    return wake_daemon(lane, bell);
}

void lane_note_steps(struct lane *lane, size_t index, uint32_t steps, int bell)
{
    atomic_store(&lane->slots[index].copied_steps, steps);
    wake_daemon(lane, bell);
}

void lane_cancel(struct lane *lane, size_t index, int bell)
{
    uint32_t expected = SLOT_WATCHED;
    if (!atomic_compare_exchange_strong(&lane->slots[index].state, &expected, SLOT_UNWANTED))
        return;
    atomic_fetch_or(&lane->unwanted, slot_bit(index));
    wake_daemon(lane, bell);
}

void lane_sleep(struct lane *lane, size_t index, uint64_t deadline_ns)
{
    struct timespec deadline = clock_timespec(deadline_ns);
    syscall(SYS_futex, &lane->slots[index].state, FUTEX_WAIT_BITSET, SLOT_SLEEPING, &deadline, NULL,
            FUTEX_BITSET_MATCH_ANY);
    lane_wake(lane, WAKE_FAN_OUT);
}

void lane_rouse(struct lane *lane, size_t index)
{
    uint32_t expected = SLOT_SLEEPING;
    atomic_compare_exchange_strong(&lane->slots[index].state, &expected, SLOT_SPINNING);
    /* An answered slot is woken too, since the daemon may have died before it woke the caller. */
    futex_wake(&lane->slots[index].state);
}

void lane_wake(struct lane *lane, int count)
{
    /* Only a thread that the kernel woke is sure to carry the chain on, so only those count. The
     * turns are bounded, since a client could refill the map for ever. */
    for (int turn = 0; count > 0 && turn < 2 * LANE_SLOTS; turn++) {
        uint64_t sleepers = atomic_load(&lane->sleepers);
        if (!sleepers)
            return;
        size_t index = take_lowest_bit(&sleepers);
        if (atomic_fetch_and(&lane->sleepers, ~slot_bit(index)) & slot_bit(index))
            count -= futex_wake(&lane->slots[index].state);
    }
}

void bell_ring(int bell)
{
    /* If the socket is full, the bell is ringing already. */
    send(bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool bell_quiet(int bell)
{
    char rings[1024];
    ssize_t count = recv(bell, rings, sizeof rings, MSG_DONTWAIT);
    return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}
