"""The stages that differ on Vulkan and Metal, where every call is generated from its definition."""
