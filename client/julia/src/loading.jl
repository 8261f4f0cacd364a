# Loading, replacing and unloading models.

# Runs `change(options, version)` on a worker, and gives the version that it made.
function change_model(change, client; persist=true, timeout=nothing, precision=nothing, max_batch=0,
    batch_delay=0, priority=:normal, keep_versions=0, warm_up=nothing, result_cache=0,
    reproducible=false)
    texts = map(text -> text === nothing ? nothing : string(text), [precision, warm_up])
    delay_us = batch_delay == 0 ? 0 : microseconds(batch_delay)
    chosen = options(CLoadOptions, !persist + 2reproducible, microseconds(timeout),
        text_pointer(texts[1]), max_batch, delay_us, priority_number(priority), keep_versions,
        text_pointer(texts[2]), result_cache)
    version = Ref{UInt64}()
    aside(() -> GC.@preserve(texts, change(chosen, version)), client)
    Int(version[])
end

"""
    load(client, name, path_or_bytes; settings...) -> version

Makes an ONNX file the newest version of a model. The settings are `persist`, `timeout`,
`precision`, `max_batch`, `batch_delay`, `priority`, `keep_versions`, `warm_up`, `result_cache` and
`reproducible`.
"""
function load(client::Client, name::AbstractString, path::AbstractString; settings...)
    change_model(client; settings...) do chosen, version
        @attempt gpud_load_file(client.handle::Handle, name::Cstring, path::Cstring,
            chosen::Ptr{CLoadOptions}, version::Ptr{UInt64})
    end
end

function load(client::Client, name::AbstractString, onnx::Vector{UInt8}; settings...)
    change_model(client; settings...) do chosen, version
        @attempt gpud_load(client.handle::Handle, name::Cstring, onnx::Ptr{Cvoid},
            length(onnx)::Csize_t, chosen::Ptr{CLoadOptions}, version::Ptr{UInt64})
    end
end

"""
    push_weights(client, name, weights; settings...) -> version

Makes a new version with other values for the ONNX initializers. `weights` is a `NamedTuple` or a
`Dict` of arrays, whose axes are in the opposite order to ONNX's.
"""
function push_weights(client::Client, name::AbstractString, weights; settings...)
    named = [(string(key), dense(eltype(value), value)) for (key, value) in pairs(weights)]
    change_model(client; settings...) do chosen, version
        tensors = CTensor[describe(values; name=pointer(key)) for (key, values) in named]
        GC.@preserve named @attempt gpud_push_weights(client.handle::Handle, name::Cstring,
            tensors::Ptr{CTensor}, length(tensors)::Csize_t, chosen::Ptr{CLoadOptions},
            version::Ptr{UInt64})
    end
end

"Copies a version of `original`, by default the newest, to `name`. Gives its version there."
function snapshot(client::Client, name::AbstractString, original::AbstractString;
    version::Integer=0, settings...)
    change_model(client; settings...) do chosen, made
        @attempt gpud_snapshot(client.handle::Handle, name::Cstring, original::Cstring,
            version::UInt64, chosen::Ptr{CLoadOptions}, made::Ptr{UInt64})
    end
end

"Drops one version of a model, or all of them."
function unload(client::Client, name::AbstractString; version::Integer=0)
    aside(client) do
        @attempt gpud_unload(client.handle::Handle, name::Cstring, version::UInt64)
    end
    nothing
end
