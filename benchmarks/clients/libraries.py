"""A tool call and the turn after it, with one of the Python libraries. It runs in their own environment.

python libraries.py LIBRARY URL
"""

import json
import sys
from pathlib import Path

TASK = json.loads(Path(__file__).with_name("task.json").read_text())
LIBRARY, URL = sys.argv[1:]


def stock(plant: str) -> str:
    """Gives how much of a plant is in stock."""
    print("TOOL RAN", plant)
    return TASK["result"]


def litellm(provider: str, base: str) -> str:
    import litellm

    parameters = {"type": "object", "properties": {"plant": {"type": "string"}}, "required": ["plant"]}
    tools = [{"type": "function", "function": {"name": "stock", "description": TASK["tool"], "parameters": parameters}}]
    messages = [{"role": "system", "content": TASK["instructions"]}, {"role": "user", "content": TASK["question"]}]
    for _ in range(3):
        chunks = litellm.completion(f"{provider}/m", messages, api_base=base, api_key="none", tools=tools, stream=True)
        messages.append(answer := litellm.stream_chunk_builder(list(chunks)).choices[0].message)
        if not answer.tool_calls:
            break
        for call in answer.tool_calls:
            result = stock(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return answer.content


def langchain(provider: str, **place: str) -> str:
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(f"{provider}:m", **place), [stock], system_prompt=TASK["instructions"])
    return agent.invoke({"messages": [TASK["question"]]})["messages"][-1].text


def pydantic_ai() -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{URL}/v1", api_key="none"))
    return Agent(model, instructions=TASK["instructions"], tools=[stock]).run_sync(TASK["question"]).output


def openai_agents() -> str:
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none"))
    agent = agents.Agent("clerk", instructions=TASK["instructions"], model="m", tools=[agents.function_tool(stock)])
    return agents.Runner.run_sync(agent, TASK["question"]).final_output


RUNS = {
    "litellm": lambda: litellm("openai", f"{URL}/v1"),
    "litellm-ollama": lambda: litellm("ollama_chat", URL),
    "langchain": lambda: langchain("openai", base_url=f"{URL}/v1", api_key="none"),
    "langchain-ollama": lambda: langchain("ollama", base_url=URL),
    "langchain-anthropic": lambda: langchain("anthropic", base_url=URL, api_key="none"),
    "pydantic-ai": pydantic_ai,
    "openai-agents": openai_agents,
}
print(RUNS[LIBRARY]())
