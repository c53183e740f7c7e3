"""InternViT, InternVL chat and Intern-S1. These classes stand in for their remote code."""

from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_w8a8.remote_code.internvl import chat_model, intern_s1, vision

# Each model, with the Auto classes that give it.
MODELS = {
    vision.InternVisionModel: (AutoModel,),
    chat_model.InternVLChatModel: (AutoModel, AutoModelForCausalLM),
    intern_s1.InternS1VisionModel: (AutoModel,),
    intern_s1.InternS1Model: (AutoModel,),
    intern_s1.InternS1ForConditionalGeneration: (AutoModelForCausalLM, AutoModelForImageTextToText),
}
