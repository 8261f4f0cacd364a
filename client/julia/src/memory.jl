# Buffers and device arrays. Neither has a finalizer: a `do` block, `close` or their client frees them.

"From `Gpud.buffer`. An array that the GPU reads and writes where it lies."
mutable struct Buffer{T,N} <: DenseArray{T,N}
    const client::Client
    const data::Ptr{T}
    const dims::Dims{N}
    @atomic open::Bool
end

"From `Gpud.device_array` or `Gpud.to_device`. `Array` and `copyto!` copy from and to it."
mutable struct DeviceArray{T,N}
    const client::Client
    const number::UInt64
    const dims::Dims{N}
    @atomic open::Bool
end

const Allocation = Union{Buffer,DeviceArray}

Base.size(a::Allocation) = a.dims
Base.isopen(a::Allocation) = (@atomic a.open) && isopen(a.client)
Base.eltype(::Type{<:DeviceArray{T}}) where {T} = T
Base.show(io::IO, a::DeviceArray{T}) where {T} = print(io, "Gpud.DeviceArray{$T}", a.dims)

alive(a::Allocation) = isopen(a) ? a : invalid("the $(nameof(typeof(a))) or its client is closed")

function byte_count(T, dims::Dims)
    type_code(T)
    all(>=(0), dims) || invalid("no array can have the size $dims")
    foldl(Base.checked_mul, dims; init=sizeof(T))
end

"""
    buffer(client, T, dims...) -> Buffer
    buffer(block, client, T, dims...)

Zeroed memory that calls use without a copy.
"""
function buffer(client::Client, T::Type, dims::Integer...)
    bytes, data = max(byte_count(T, Dims(dims)), 1), Ref{Ptr{Cvoid}}()
    aside(client) do
        @attempt gpud_buffer_alloc(client.handle::Handle, bytes::Csize_t, data::Ptr{Ptr{Cvoid}})
    end
    Buffer{T,length(dims)}(client, data[], dims, true)
end

Base.IndexStyle(::Type{<:Buffer}) = IndexLinear()
Base.elsize(::Type{<:Buffer{T}}) where {T} = sizeof(T)
Base.unsafe_convert(::Type{Ptr{T}}, b::Buffer{T}) where {T} = alive(b).data

function Base.getindex(b::Buffer, i::Int)
    @boundscheck checkbounds(b, i)
    unsafe_load(alive(b).data, i)
end

function Base.setindex!(b::Buffer, value, i::Int)
    @boundscheck checkbounds(b, i)
    unsafe_store!(alive(b).data, value, i)
    b
end

"""
    device_array(client, T, dims...; wait=true, timeout) -> DeviceArray
    device_array(block, client, T, dims...; ...)

Zeros on the device. While there is no room it waits its turn, or fails as `:busy`.
"""
function device_array(client::Client, T::Type, dims::Integer...; wait=true, timeout=nothing)
    bytes, number = max(byte_count(T, Dims(dims)), 1), Ref{UInt64}()
    chosen = options(CNumberOptions, !wait, microseconds(timeout))
    aside(client) do
        @attempt gpud_device_alloc(
            client.handle::Handle, bytes::Csize_t, chosen::Ptr{CNumberOptions}, number::Ptr{UInt64})
    end
    DeviceArray{T,length(dims)}(client, number[], dims, true)
end

"""
    to_device(client, array; wait=true, timeout) -> DeviceArray
    to_device(block, client, array; ...)
"""
function to_device(client::Client, values::AbstractArray{T}; options...) where {T}
    made = device_array(client, T, size(values)...; options...)
    try
        return copyto!(made, values)
    catch
        close(made)
        rethrow()
    end
end

function Base.copyto!(to::DeviceArray{T}, from::AbstractArray) where {T}
    size(from) == size(to) || throw(DimensionMismatch("expected $(size(to)), got $(size(from))"))
    values = dense(T, from)
    aside(to.client) do
        @attempt gpud_device_upload(to.client.handle::Handle, alive(to).number::UInt64, 0::Csize_t,
            values::Ptr{Cvoid}, byte_count(T, size(to))::Csize_t, C_NULL::Ptr{Cvoid})
    end
    to
end

function Base.Array(from::DeviceArray{T}) where {T}
    values = Array{T}(undef, size(from))
    aside(from.client) do
        @attempt gpud_device_download(from.client.handle::Handle, alive(from).number::UInt64,
            0::Csize_t, values::Ptr{Cvoid}, sizeof(values)::Csize_t, C_NULL::Ptr{Cvoid})
    end
    values
end

release(b::Buffer) = @attempt gpud_buffer_free(b.client.handle::Handle, b.data::Ptr{Cvoid})
release(a::DeviceArray) = @attempt gpud_device_free(a.client.handle::Handle, a.number::UInt64)

function Base.close(a::Allocation)
    (@atomicswap a.open = false) || return
    try
        aside(() -> release(a), a.client)
    catch problem
        # It has gone already, with its client or its daemon.
        isopen(a.client) && !(problem isa GpudError && problem.status == :lost) && rethrow()
    end
    nothing
end

"Memory that the library can be given as it is."
const Contiguous{T} =
    Union{Array{T},Buffer{T},Base.FastContiguousSubArray{T,<:Any,<:Union{Array,Buffer}}}

# A float may be rounded, but nothing may overflow or lose a fraction.
dense(::Type{T}, values::Contiguous{T}) where {T} = values
dense(::Type{T}, value::Number) where {T} = dense(T, fill(value))
dense(::Type{T}, a::DeviceArray) where {T} =
    eltype(a) == T ? a : invalid("expected $T on the device, got $(eltype(a))")
function dense(::Type{T}, values) where {T}
    map!(Array{T}(undef, size(values)), values) do value
        converted = convert(T, value)
        isinf(converted) && isfinite(value) ? throw(InexactError(:convert, T, value)) : converted
    end
end

function describe(values; name=C_NULL)
    T, dims = eltype(values), size(values)
    on_device = values isa DeviceArray
    CTensor(; name, dtype=type_code(T), rank=length(dims), shape=row_major(dims),
        bytes=byte_count(T, dims), data=on_device ? C_NULL : pointer(values),
        device=on_device ? alive(values).number : 0)
end
