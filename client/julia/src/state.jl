# Recurrent state that stays on the daemon.

"From `Gpud.state`. Call it as its model, without the inputs and outputs that it carries."
mutable struct State
    const model::Model  # With only the other inputs and outputs.
    const whole::Model
    const carried::Vector{Pair{String,String}}
    const rows::Int
    const handle::Handle
    @atomic open::Bool
end

"""
    state(model, "output" => "input", ...; rows=1, wait=true, timeout) -> State
    state(block, model, ...)

Each output feeds that input of the next call. The values start as zeros. A state serves one call at
a time, and only a call that succeeds changes it.
"""
function state(m::Model, pairs::Pair...; rows::Integer=1, wait=true, timeout=nothing)
    carried, handle = [string(output) => string(input) for (output, input) in pairs], Ref{Handle}()
    outputs, inputs = first.(carried), last.(carried)
    chosen = options(CNumberOptions, !wait, microseconds(timeout))
    aside(m.client) do
        GC.@preserve carried @attempt gpud_state_open(m.handle::Handle,
            pointer.(outputs)::Ptr{Ptr{UInt8}}, pointer.(inputs)::Ptr{Ptr{UInt8}},
            length(carried)::Csize_t, rows::Csize_t, chosen::Ptr{CNumberOptions}, handle::Ptr{Handle})
    end
    rest = Model(m.client, m.handle, m.name, filter(port -> port.name ∉ inputs, m.inputs),
        filter(port -> port.name ∉ outputs, m.outputs))
    State(rest, m, carried, rows, handle[], true)
end

Base.isopen(s::State) = (@atomic s.open) && isopen(s.model.client)
Base.show(io::IO, s::State) = print(io, "Gpud.State(", repr(s.model.name), ")")

handle_of(s::State) = isopen(s) ? s.handle : invalid("the state or its client is closed")

"No call may be using it."
function Base.close(s::State)
    (@atomicswap s.open = false) && isopen(s.model.client) || return
    aside(s.model.client) do
        ccall(@symbol(:gpud_state_close), Cvoid, (Handle,), s.handle)
    end
end

infer(s::State, inputs; options...) = infer(s.model, inputs; state=handle_of(s), options...)
(s::State)(inputs...; options...) = s.model(inputs...; state=handle_of(s), options...)

"Sets a state's values to zeros, which also makes one that was lost usable again."
function reset!(s::State)
    aside(() -> @attempt(gpud_state_reset(handle_of(s)::Handle)), s.model.client)
    s
end

"The value that feeds this input."
function Base.getindex(s::State, input::Union{AbstractString,Symbol})
    name, value = string(input), Ref{CTensor}()
    aside(s.model.client) do
        GC.@preserve name begin
            value[] = CTensor(; name=pointer(name))
            @attempt gpud_state_read(handle_of(s)::Handle, value::Ptr{CTensor})
        end
    end
    take_output(value[], nothing)
end

function Base.copy!(to::State, from::State)
    aside(to.model.client) do
        @attempt gpud_state_copy(handle_of(to)::Handle, handle_of(from)::Handle)
    end
    to
end

Base.copy(s::State) = copy!(state(s.whole, s.carried...; s.rows), s)
