from hf_w8a8_cli.app import app

if __name__ == "__main__":
    app(prog_name="hf-w8a8")
