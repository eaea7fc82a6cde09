/* gpuwrap's lease protocol, for the model checker spin. JOBS jobs, two or three, want one card.
 *
 * Each statement is one step, and a process may be stopped between any two for as long as any
 * other can move. The runtime may carry out a request at any later time. FAULTS times in a run, a
 * launcher or keeper is killed, a keeper is stopped for good, a record is deleted, or the runtime
 * gives no answer.
 *
 * A launcher is any way in, during its call of core.acquire. The steps have the names of the
 * code's. -DNO_x takes the safeguard x out.
 */
#define NOBODY 255
#define ANY(condition) (condition(0) || condition(1) || condition(JOBS - 1))

mtype = { absent, unstarted, running, over };

/* What is true. A launcher becomes its job's client, or on the host the job itself. */
bool launcher[JOBS] = true, keeper[JOBS], stopped[JOBS], descendant, computes[JOBS];
bool in_container;         /* Job 0 is a container, or else may leave a descendant. */
mtype container = absent;
bool create_sent, start_sent;
byte faults;
bool keeper_lost, record_deleted;

/* The ledger. */
byte lock = NOBODY, turns, turn[JOBS];
bool lease[JOBS], ended[JOBS], lease_lock[JOBS], bell[JOBS];

#define KEEPER(k)       (JOBS + k) /* As a holder of the lock. A launcher is just k. */
#define is_container(k) (k == 0 && in_container)
#define is_waiting(k)   (turn[k] && launcher[k])
#define is_ahead(k)     (is_waiting(k) && (!turn[me] || turn[k] < turn[me]))
#define is_computing(k) computes[k]
#define is_alive(k)     (launcher[k] || keeper[k])
#define is_launching(k) launcher[k]
#define has_lease(k)    lease[k]
#ifdef NO_LEASE_LOCKS
#define is_deleted(k)   false
#else
#define is_deleted(k)   (lease_lock[k] && !lease[k] && !ended[k])
#endif
#ifdef NO_DESCENDANTS
#define has_work(k)     launcher[k]
#else
#define has_work(k)     (launcher[k] || (k == 0 && descendant))
#endif
#ifdef NO_CONTAINER_CHECK
#define from_kernel(k)  (!has_work(k))
#else
#define from_kernel(k)  (!has_work(k) && !is_container(k))
#endif

inline begin_work(k) { assert(!ANY(is_computing)); computes[k] = true }
inline fault() { faults < FAULTS -> faults++ }
inline unlock(who) { lock = (lock == who -> NOBODY : lock) }
inline take_lock(who) {
#ifndef NO_LOCK
    atomic { lock == NOBODY -> lock = who }
#else
    skip
#endif
}

/* What the kernel does when a process ends. A keeper inherits its launcher's lease lock. */
inline end_launcher(k) {
    launcher[k] = false;
    unlock(k);
    lease_lock[k] = lease_lock[k] && keeper[k];
    computes[k] = computes[k] && k == 0 && (in_container || descendant)
}
inline end_keeper(k) { keeper[k] = false; unlock(KEEPER(k)); lease_lock[k] = false }

/* Transaction.sweep. `known` says that job 0's runtime has shown its lease to have ended. */
inline sweep(known) {
    d_step {
        for (at : 0 .. JOBS - 1) {
            if
            :: lease[at] && (from_kernel(at) || (at == 0 && known)) -> lease[at] = false; ended[at] = true
            :: else
            fi
        }
        at = 0
    }
}

/* Ledger.wake_waiters, which needs no lock. */
inline wake() {
#ifndef NO_WAKE
    d_step { for (at : 0 .. JOBS - 1) { bell[at] = is_waiting(at) }; at = 0 }
#else
    skip
#endif
}

/* ContainerRun.from_runtime: `verdict` becomes true if the container's lease has ended. */
inline from_runtime(verdict) {
#ifndef NO_CLIENT_FIRST
    client_ended = !launcher[0];
#endif
    if
    :: seen = container
#ifdef NO_HOLD_IF_UNSURE
    :: atomic { fault(); seen = absent }
#else
    :: atomic { fault(); seen = running }
#endif
    fi;
#ifdef NO_CLIENT_FIRST
    client_ended = !launcher[0];
#endif
#ifndef NO_REMOVAL
    if /* _look_again: the removal either prevents a start that is under way, or fails. */
    :: client_ended && seen == unstarted ->
        container = (container == unstarted -> absent : container);
        seen = container
    :: else
    fi;
#endif
    d_step { verdict = client_ended && seen != running; seen = absent; client_ended = false }
}

proctype Keeper(byte me) {
    byte at;
    mtype seen = absent;
    bool client_ended, verdict, has_looked;
    {
        do
        :: !lease[me] && !ended[me] -> /* lifecycle.restore */
            take_lock(KEEPER(me)); lease[me] = !ended[me]; unlock(KEEPER(me)); wake()
        :: is_container(me) && (!has_looked || (!launcher[0] && container != running)) ->
            has_looked = true;
            from_runtime(verdict);
            if :: verdict -> break :: else fi
        :: !is_container(me) && !has_work(me) -> break
        od;
        take_lock(KEEPER(me)); /* lifecycle.release */
        d_step { lease_lock[me] = false; lease[me] = false; ended[me] = true };
        unlock(KEEPER(me));
        wake();
        d_step { end_keeper(me) }
    } unless { !keeper[me] || stopped[me] }
}

proctype Launcher(byte me) {
    byte at, timeouts, nearest;
    mtype seen = absent;
    bool client_ended, known_ended, is_free, woke_on_timer;
    {
        skip;
try:    take_lock(me); /* Attempt.run */
        sweep(known_ended);
        if /* Wait._update_wants: a waiter keeps its turn, or leaves if it now wants nothing. */
        :: me == 1 && turn[me] -> unlock(me); turn[me] = 0; goto done /* Entry.leave has no lock. */
        :: true
        fi;
        d_step { /* Both come from one reading of the ledger. */
            is_free = !ANY(has_lease) && !ANY(is_deleted) && !ANY(is_ahead);
            nearest = NOBODY;
            for (at : 0 .. JOBS - 1) { nearest = (is_ahead(at) -> at : nearest) }
            at = 0
        };
        if
        :: is_free -> goto grant
        :: else
        fi;
#ifdef NO_JOIN_UNDER_LOCK
        unlock(me);
#endif
        d_step { if :: !turn[me] -> turns++; turn[me] = turns :: else fi };
        unlock(me);
#ifndef NO_RECOVERY
        if /* judge_leases */
        :: in_container && lease[0] && !launcher[0] && (!keeper[0] || woke_on_timer) ->
            from_runtime(known_ended);
            if :: known_ended -> goto try :: else fi
        :: else
        fi;
#endif
        atomic { /* sleep */
            if
            :: bell[me] -> bell[me] = false; woke_on_timer = false
#ifndef NO_NEIGHBOUR
            :: nearest != NOBODY && !is_waiting(nearest) -> woke_on_timer = false
#endif
#ifndef NO_RECHECK
            :: timeout && nearest == NOBODY -> /* Nothing else can move. */
                assert(faults > 0);            /* Only a fault may lose a wake-up, */
                timeouts++;
                assert(timeouts <= FAULTS);    /* and the card must not stay held. */
                woke_on_timer = true
#endif
            fi
        };
        goto try;

grant:  lease_lock[me] = true; /* leases.write */
        lease[me] = true;
        turn[me] = 0;
        unlock(me);
        atomic { keeper[me] = true; run Keeper(me) }; /* core.keep */
        if /* execute */
        :: is_container(me) ->
            create_sent = true;
            container == unstarted -> start_sent = true;
            if :: container == over :: container == running /* -d */ fi
        :: else ->
            d_step { begin_work(me) };
            if :: me == 0 -> descendant = true :: skip fi
        fi;
done:   skip;
        d_step { end_launcher(me) }
    } unless { !launcher[me] }
}

proctype World() {
    byte at;
end: do
    :: d_step { create_sent -> create_sent = false; container = unstarted }
    :: d_step { start_sent && container == unstarted -> begin_work(0); container = running }
    :: d_step { container == running -> container = over; computes[0] = false }
    :: d_step { descendant -> descendant = false; computes[0] = computes[0] && launcher[0] }
    :: atomic {
        ANY(is_alive) && faults < FAULTS -> select (at : 0 .. JOBS - 1);
        if
        :: launcher[at] -> end_launcher(at)
        /* A deleted record is restored only by its keeper, so the two are never both lost. */
        :: keeper[at] && !record_deleted -> end_keeper(at); keeper_lost = true
        :: keeper[at] && !record_deleted && lock != KEEPER(at) -> stopped[at] = true; keeper_lost = true
        :: lease[at] && !keeper_lost -> lease[at] = false; record_deleted = true
        :: else
        fi;
        faults++; at = 0
    }
    od
}

init {
    atomic {
        if :: in_container = true :: skip fi;
        run World(); run Launcher(0); run Launcher(1);
        if :: JOBS > 2 -> run Launcher(2) :: else fi
    }
    /* When all is over, only a fault can have left a lease for the next caller to judge. */
    timeout && !ANY(is_launching);
    assert(faults > 0 || !ANY(has_lease))
}
