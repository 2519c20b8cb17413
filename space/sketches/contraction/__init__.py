"""The sketch for matmuls and convolutions, built around a register tile.

    for batch axes, row blocks, column blocks:          parallel; the blocks are sized for the L2
        copy this block's part of an operand            if it is padded, strided or narrow
        for depth blocks:
            for column tiles, row tiles:                in either order
                sums[rows, vectors] = 0                 in registers
                for the reduction:
                    sums += left[row] * right[vector]   an FMA, or a dot-product instruction
                target = epilogue(sums)

`orientation` picks the axis for the lanes, `sketch` asks for the knobs, `tiling` is the geometry
that follows from them, `staging` and `writer` write the code, and `costs` describes it.
"""
