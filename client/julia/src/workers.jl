# Threads of our own, on which the library's blocking functions run while their tasks sleep.
#
# `@threadcall` has four threads, so four allocations that wait for room would keep out the call
# that frees some. This pool grows to the number of calls that wait at once.

struct Job
    work::Any
    outcome::Channel{Any}
end

const IDLE_WORKERS = Channel{Job}[]
const NEW_WORKERS = Channel{Channel{Job}}(Inf)
const WORKERS_LOCK = ReentrantLock()

function run_worker(::Ptr{Cvoid})
    inbox = take!(NEW_WORKERS)
    while true
        run_job(take!(inbox), inbox)
    end
    C_NULL
end

function run_job(job, inbox)
    outcome = try
        Base.invokelatest(job.work)
    catch problem
        problem
    end
    @lock WORKERS_LOCK push!(IDLE_WORKERS, inbox)
    put!(job.outcome, outcome)
end

function new_worker()
    thread, start = Ref{Culong}(), @cfunction(run_worker, Ptr{Cvoid}, (Ptr{Cvoid},))
    problem = @ccall pthread_create(
        thread::Ref{Culong}, C_NULL::Ptr{Cvoid}, start::Ptr{Cvoid}, C_NULL::Ptr{Cvoid})::Cint
    problem == 0 || throw(GpudError(:no_memory, "cannot start a thread: $(Libc.strerror(problem))"))
    put!(NEW_WORKERS, Channel{Job}(1))
end

"Starts `work()` on a worker. The channel gets its result, or its exception."
function start_aside(work)
    job = Job(work, Channel{Any}(1))
    put!(@lock(WORKERS_LOCK, isempty(IDLE_WORKERS) ? new_worker() : pop!(IDLE_WORKERS)), job)
    job.outcome
end

aside(work) = check(take!(start_aside(work)))
