"""The columns of rows and batches."""

#: The label that the loss leaves out.
IGNORE = -100
#: Columns that are 1 where a token is in the loss, from which labels can be made.
LOSS_MASKS = ("completion_mask", "assistant_masks")
