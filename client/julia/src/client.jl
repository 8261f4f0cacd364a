# A connection, and the queue through which its calls go.

# How long the collector waits before it looks whether its client is closing.
const COLLECT_WAIT_US = 20_000

"From `Gpud.connect`. Closing it frees everything that was made from it."
mutable struct Client
    const handle::Handle
    const queue::Handle
    const changed::Threads.Condition  # Guards the rest.
    const models::Dict{Tuple{String,Int},Any}
    const running::Dict{Ptr{Cvoid},Any}  # By tag. It keeps each call's memory alive.
    users::Int  # The collector, and the operations that are under way.
    open::Bool
end

"""
    connect([server]; timeout=60, token, shared_memory=true) -> Client
    connect(block, [server]; ...)

Connects to a socket's path or to `HOST:PORT`. Without `server` it tries `GPUD_SERVER`, or else your
own daemon and then the system's. `timeout` is in seconds, and holds for each call that sets none.
"""
function connect(
    server::Union{AbstractString,Nothing}=nothing; timeout=nothing, token=nothing, shared_memory=true
)
    secret = token === nothing ? nothing : String(token)
    chosen = options(CConnectOptions, !shared_memory, microseconds(timeout), text_pointer(secret))
    handle, queue = Ref{Handle}(), Ref{Handle}()
    aside() do
        GC.@preserve secret @attempt gpud_connect(
            something(server, "")::Cstring, chosen::Ptr{CConnectOptions}, handle::Ptr{Handle})
    end
    try
        check(@attempt gpud_queue_open(handle[]::Handle, queue::Ptr{Handle}))
        client = Client(handle[], queue[], Threads.Condition(), Dict(), Dict(), 1, true)
        start_aside(() -> collect_calls(client))
        return client
    catch
        close_handle(handle[])
        rethrow()
    end
end

close_handle(handle) = ccall(@symbol(:gpud_close), Cvoid, (Handle,), handle)

function enter(client::Client)
    @lock client.changed begin
        client.open || invalid("the client is closed")
        client.users += 1
    end
end

function leave(client::Client)
    @lock client.changed begin
        client.users -= 1
        client.open || notify(client.changed)
    end
end

"Runs `work()` on a worker, and keeps the client open until it ends."
function aside(work, client::Client)
    aside() do
        enter(client)
        try
            work()
        finally
            leave(client)
        end
    end
end

function collect_calls(client::Client)
    tag = Ref{Ptr{Cvoid}}()
    while @lock client.changed client.open || client.users > 1
        outcome = @attempt gpud_collect(
            client.queue::Handle, COLLECT_WAIT_US::UInt64, tag::Ptr{Ptr{Cvoid}})
        tag[] == C_NULL || end_call(client, tag[], outcome)
    end
    leave(client)
end

"Waits for what is under way, and then frees the client's buffers and device arrays."
function Base.close(client::Client)
    @lock client.changed begin
        client.open || return
        client.open = false
        while client.users > 0
            wait(client.changed)
        end
    end
    close_handle(client.handle)
end

Base.isopen(client::Client) = client.open
Base.show(io::IO, client::Client) = print(io, "Gpud.Client(", client.open ? "open)" : "closed)")

"""
    report(client, topic) -> String

The JSON that `gpud-cli status --json` or `models --json` prints, for `:status` or `:models`.
"""
function report(client::Client, topic)
    aside(client) do
        json = Ref{Ptr{UInt8}}()
        check(@attempt gpud_report(
            client.handle::Handle, string(topic)::Cstring, json::Ptr{Ptr{UInt8}}))
        text = unsafe_string(json[])
        free(json[])
        text
    end
end
