# Models, and calls of them. A call is submitted by its task and ended by its client's collector.

"An input or output. Its `size` has the batch last, with `nothing` for what may vary."
struct Port
    name::String
    eltype::DataType
    size::Union{Nothing,Tuple{Vararg{Union{Nothing,Int}}}}
end

"From `Gpud.model`. Call it as a function. It lasts as long as its client."
struct Model
    client::Client
    handle::Handle
    name::String
    inputs::Vector{Port}
    outputs::Vector{Port}
end

Base.show(io::IO, m::Model) = print(io, "Gpud.Model(", repr(m.name), ")")

function read_ports(handle, port_at)
    ports = Port[]
    while (at = ccall(port_at, Ptr{CPort}, (Handle, Csize_t), handle, length(ports))) != C_NULL
        port = unsafe_load(at)
        name = unsafe_string(port.name)
        haskey(TYPES, port.dtype) || throw(GpudError(:unsupported, "'$name' is of bfloat16"))
        dims = port.rank < 0 ? nothing : map(n -> n < 0 ? nothing : n, column_major(port))
        push!(ports, Port(name, port.is_string != 0 ? String : TYPES[port.dtype], dims))
    end
    ports
end

"""
    model(client, name; version) -> Model

Without `version`, each call goes to the version that is newest at the time. Each opening asks the
daemon, so keep the model.
"""
function model(client::Client, name::AbstractString; version::Integer=0)
    aside(client) do
        handle, kept = Ref{Handle}(), nothing
        check(@attempt gpud_model_open(client.handle::Handle, name::Cstring,
            options(CNumberOptions, 0, version)::Ptr{CNumberOptions}, handle::Ptr{Handle}))
        try
            inputs = read_ports(handle[], @symbol(:gpud_model_input))
            outputs = read_ports(handle[], @symbol(:gpud_model_output))
            kept = remember(Model(client, handle[], name, inputs, outputs), version)
        finally
            kept !== nothing && kept.handle == handle[] ||
                ccall(@symbol(:gpud_model_close), Cvoid, (Handle,), handle[])
        end
    end
end

# A model lasts as long as its client, so one that is as good as the new one is given instead.
function remember(m::Model, version)
    models, key = m.client.models, (m.name, Int(version))
    @lock m.client.changed begin
        known::Model = get(models, key, m)
        models[key] = (known.inputs, known.outputs) == (m.inputs, m.outputs) ? known : m
    end
end

forget(m::Model) = @lock m.client.changed filter!(((_, known),) -> known !== m, m.client.models)

mutable struct Call
    const inputs::Vector{Any}
    const places::Vector{Any}  # Where each output goes, or nothing for a new array.
    const outputs::Vector{CTensor}
    const version::Base.RefValue{UInt64}
    const ended::Base.Event
    outcome::Union{Nothing,GpudError}
end

function end_call(client::Client, tag, outcome)
    call::Call = @lock client.changed pop!(client.running, tag)
    call.outcome = outcome
    leave(client)
    notify(call.ended)
end

function submit(m::Model, call::Call, timeout, priority, state, seed)
    client, tag, inputs = m.client, pointer_from_objref(call), CTensor[map(describe, call.inputs);]
    version = Base.unsafe_convert(Ptr{UInt64}, call.version)
    seeds = seed === nothing ? nothing : UInt64[seed % UInt64]
    chosen = options(CCallOptions, 0, microseconds(timeout), version, priority_number(priority), 0,
        state, seeds === nothing ? C_NULL : pointer(seeds))
    @lock client.changed begin
        enter(client)
        client.running[tag] = call
    end
    refusal = GC.@preserve seeds @attempt gpud_submit(client.queue::Handle, m.handle::Handle,
        inputs::Ptr{CTensor}, length(inputs)::Csize_t, call.outputs::Ptr{CTensor},
        length(call.outputs)::Csize_t, chosen::Ptr{CCallOptions}, tag::Ptr{Cvoid})
    refusal === nothing || end_call(client, tag, refusal)
end

# A task that is interrupted cancels its call, and keeps the call's memory until that has ended.
function await(client::Client, call::Call)
    try
        wait(call.ended)
    catch
        tag = pointer_from_objref(call)
        @lock client.changed if haskey(client.running, tag)
            @attempt gpud_cancel(client.queue::Handle, tag::Ptr{Cvoid})
        end
        wait(call.ended)
        foreach((output, place) -> place === nothing && free(output.data), call.outputs, call.places)
        rethrow()
    end
end

function take_output(output::CTensor, ::Nothing)
    values = Array{TYPES[output.dtype]}(undef, column_major(output))
    @ccall memcpy(values::Ptr{Cvoid}, output.data::Ptr{Cvoid}, sizeof(values)::Csize_t)::Ptr{Cvoid}
    free(output.data)
    values
end

function take_output(output::CTensor, place)
    dims = column_major(output)
    size(place) == dims ? place : DimensionMismatch("expected a place of $dims, got $(size(place))")
end

function by_port(ports, given::Union{NamedTuple,AbstractDict})
    named = Dict{String,Any}(string(name) => value for (name, value) in pairs(given))
    values = Any[pop!(named, port.name, nothing) for port in ports]
    isempty(named) || invalid("expected '$(first(keys(named)))' among $([p.name for p in ports])")
    values
end
function by_port(ports, given::Tuple)
    length(given) <= length(ports) ||
        invalid("expected $([p.name for p in ports]), got $(length(given)) arrays")
    Any[get(given, i, nothing) for i in eachindex(ports)]
end
by_port(ports, given) = by_port(ports, (given,))

string_code(text::AbstractString) = (bytes = String(text);
    ccall(@symbol(:gpud_string_code), Int64, (Ptr{UInt8}, Csize_t), bytes, sizeof(bytes)))
string_code(other) = invalid("expected a string, got $(typeof(other))")

adapt(port::Port, value) =
    port.eltype == String ? dense(Int64, string_code.(value)) : dense(port.eltype, value)
adapt(port::Port, ::Nothing) = invalid("input '$(port.name)' is missing")

describe_place(::Port, ::Nothing) = CTensor()
function describe_place(port::Port, place)
    place isa Union{Contiguous{port.eltype},DeviceArray{port.eltype}} ||
        invalid("output '$(port.name)' needs a dense array of $(port.eltype), got $(typeof(place))")
    describe(place)
end

# A version that is newer than the model's opening may have other strings.
function as_strings(m::Model, codes, version; reopens=true)
    found = map(code -> ccall(@symbol(:gpud_model_string), Cstring, (Handle, Int64), m.handle, code), codes)
    all(!=(C_NULL), found) && return map(unsafe_string, found)
    reopens || throw(GpudError(:unsupported, "an output is a string that the model does not hold"))
    as_strings(model(m.client, m.name; version), codes, version; reopens=false)
end

"""
    infer(model, inputs; into, timeout, priority=:normal, seed) -> (; outputs, version)

`inputs` is an array, a tuple, or a `NamedTuple` or `Dict` by name. `into` has the same forms, and
gives outputs their places: arrays, buffers or device arrays of the right size. `outputs` is a tuple
in the model's order, and `version` is that of the model that answered.
"""
function infer(m::Model, inputs; into=(), timeout=nothing, priority=:normal, seed=nothing,
    state::Handle=C_NULL)
    arrays = Any[adapt(port, value) for (port, value) in zip(m.inputs, by_port(m.inputs, inputs))]
    places = by_port(m.outputs, into)
    outputs = CTensor[describe_place(port, place) for (port, place) in zip(m.outputs, places)]
    call = Call(arrays, places, outputs, Ref{UInt64}(), Base.Event(), nothing)
    submit(m, call, timeout, priority, state, seed)
    await(m.client, call)
    # Only opening it again gets past a version that was lost.
    call.outcome !== nothing && call.outcome.status == :lost && state == C_NULL && forget(m)
    check(call.outcome)
    version = Int(call.version[])
    taken = map(Tuple(m.outputs), Tuple(map(take_output, outputs, places))) do port, values
        port.eltype == String ? as_strings(m, values, version) : check(values)
    end
    (; outputs=taken, version)
end

"Gives the output, or a tuple of them if there are several. It takes `infer`'s keywords."
function (m::Model)(inputs...; options...)
    named = length(inputs) == 1 && inputs[1] isa Union{NamedTuple,AbstractDict}
    outputs = infer(m, named ? inputs[1] : inputs; options...).outputs
    length(outputs) == 1 ? outputs[1] : outputs
end
