"""
Runs ONNX models on a GPU that the gpud daemon owns.

    Gpud.connect() do client
        y = Gpud.model(client, "net")(x)
    end

Arrays have Flux's layout, with the batch last. Any task on any thread may use anything here.
"""
module Gpud

using Libdl

export GpudError

include("library.jl")
include("workers.jl")
include("client.jl")
include("memory.jl")
include("model.jl")
include("state.jl")
include("loading.jl")

# Each of these also takes a `do` block, and closes what it made when the block ends.
for make in (:connect, :buffer, :device_array, :to_device, :state)
    @eval function $make(block::Function, arguments...; options...)
        made = $make(arguments...; options...)
        try
            return block(made)
        finally
            close(made)
        end
    end
end

end
