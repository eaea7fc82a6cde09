/* A grant that is split among containers, as a Compose project's is. lease.pml has the rest.
 *
 * A project of two containers, which share one card, competes with a rival. Its client gets
 * a lease for each container, a "slot", and these last as long as it does. Each container is then
 * created through the private socket, whose handler takes the slot over into a lease that lasts as
 * long as the container. FAULTS times in a run, the client or a handler is killed.
 *
 * Keepers and the queue are left out: whoever takes the lock first clears what has ended, and a
 * waiter tries whenever it could start. -DNO_x takes the safeguard x out.
 */
#define CONTAINERS 2
#define NOBODY     255
#define CLIENT     CONTAINERS /* As a holder of the lock. A handler is just its container's k. */
#define RIVAL      (CONTAINERS + 1)
#define ANY(condition) (condition(0) || condition(1))

mtype = { absent, unstarted, running, over };

/* What is true. */
bool client = true, handler[CONTAINERS], start_sent[CONTAINERS], rival_computes;
mtype container[CONTAINERS] = absent;
byte faults;

/* The ledger. */
byte lock = NOBODY;
bool slot[CONTAINERS], lease[CONTAINERS], rival_lease;

#define is_running(k)  (container[k] == running)
#define is_handling(k) handler[k]
#define has_record(k)  (slot[k] || lease[k])
#ifdef NO_SLOT_RECOVERY
#define slot_lives(k)  slot[k]
#else
#define slot_lives(k)  (slot[k] && client)
#endif
#ifdef NO_OWN_LEASES
#define lease_lives(k) (lease[k] && client)
#else
#define lease_lives(k) (lease[k] && (handler[k] || is_running(k)))
#endif
#define holds_card(k)  (slot_lives(k) || lease_lives(k))

inline unlock(who) { lock = (lock == who -> NOBODY : lock) }

/* Ledger.change, with Transaction.sweep. A container that nobody will start is removed. */
inline change(who) {
    d_step {
        lock == NOBODY -> lock = who;
        for (at : 0 .. CONTAINERS - 1) {
            slot[at] = slot_lives(at);
            lease[at] = lease_lives(at);
            if :: !handler[at] && container[at] == unstarted -> container[at] = over :: else fi
        }
        at = 0
    }
}

proctype Handler(byte me) {
    byte at;
    {
        skip;
try:    change(me); /* Attempt.run */
        if
#ifdef NO_SLOT_CHECK
        :: true ->
#else
        :: slot[me] ->
#endif
#ifdef NO_ONE_TRANSACTION
            slot[me] = false; unlock(me); change(me);
#endif
            lease[me] = true; /* leases.write */
            slot[me] = false
        /* Without its slot it queues, though never for its own project. */
        :: !slot[me] && !rival_lease -> lease[me] = true
        :: else -> unlock(me); !rival_lease -> goto try
        fi;
        unlock(me);
        container[me] = unstarted;
        start_sent[me] = true;
        container[me] != unstarted; /* unstarted.Holder stays until the start has passed. */
        handler[me] = false
    } unless { !handler[me] }
}

active proctype Client() {
    byte at, next;
    {
        skip;
try:    change(CLIENT); /* compose.up._slots */
        if :: rival_lease -> unlock(CLIENT); !rival_lease -> goto try :: else fi;
        for (next : 0 .. CONTAINERS - 1) { slot[next] = true };
        unlock(CLIENT);
        for (next : 0 .. CONTAINERS - 1) { atomic { handler[next] = true; run Handler(next) } };
        !ANY(is_handling); /* up -d */
        client = false
    } unless { !client }
}

active proctype Rival() {
    byte at;
try: change(RIVAL);
    if :: ANY(has_record) -> unlock(RIVAL); !ANY(holds_card) -> goto try :: else fi;
    rival_lease = true;
    unlock(RIVAL);
    d_step { assert(!ANY(is_running)); rival_computes = true };
    d_step { rival_computes = false; rival_lease = false }
}

#define RUNTIME(k) \
    :: d_step { start_sent[k] && container[k] == unstarted -> \
                assert(!rival_computes); container[k] = running } \
    :: d_step { is_running(k) -> container[k] = over } \
    :: d_step { handler[k] && faults < FAULTS -> faults++; handler[k] = false; unlock(k) }

active proctype World() {
end: do
    RUNTIME(0)
    RUNTIME(1)
    :: d_step { client && faults < FAULTS -> faults++; client = false; unlock(CLIENT) }
    od
}
